"""The tools that Turngate provides, from what the model is told of them."""

from turngate.contracts import pb
from turngate.contracts.config import SandboxConfig
from turngate.contracts.models import ToolSpec
from turngate.tools import builtins, overflow
from turngate.tools.sandbox import tools as sandbox

from .markdown import table

INTRO = """# Built-in tools

Each description here is the text that the model gets. Words in capitals stand for names of your own.
"""
BOUNDS = {
    "minimum": "At least {:,}.",
    "maximum": "At most {:,}.",
    "maxLength": "At most {:,} characters.",
    "maxItems": "At most {:,} items.",
}


def argument(name, schema, required):
    kind = f"array of {schema['items']['type']}" if "items" in schema else schema["type"]
    notes = [" ".join(schema.get("description", "").split())]
    notes += [text.format(schema[key]) for key, text in BOUNDS.items() if key in schema]
    if schema.get("minLength") or schema.get("minItems"):
        notes.append("Not empty.")
    if "pattern" in schema:
        notes.append(f"It matches `{schema['pattern']}`.")
    return f"`{name}`", kind, "Yes" if name in required else "No", " ".join(notes).strip()


def section(spec):
    schema = spec.parameters
    rows = [argument(*each, schema["required"]) for each in schema["properties"].items()]
    body = table(["Argument", "Type", "Required", "Notes"], rows) if rows else "No arguments.\n"
    return f"### {spec.name}\n\n{spec.description}\n\n{body}"


def pages():
    delegate = builtins.delegate_spec([pb.SubAgent(name="NAME", description="DESCRIPTION")])
    loader = overflow.loader("load_tools", [ToolSpec("NAME", "DESCRIPTION", {})]).spec
    loader.parameters["properties"]["names"]["description"] = (
        "Chosen from the other tools, which the model sees listed here."
    )
    specs = [*builtins.SPECS.values(), delegate]
    groups = {
        "## Chosen by name\n\nAn agent lists these in its `tools`.\n": [
            spec for spec in specs if spec.name not in builtins.IMPLIED
        ],
        "## Offered when they are needed\n\n"
        "`ask_parent` goes to a named delegate, and `delegate` to an agent with sub-agents. `read_artifact`\n"
        "comes once a long output or a file is stored, and `load_tools` with more than 128 tools.\n": [
            *(spec for spec in specs if spec.name in builtins.IMPLIED),
            loader,
        ],
        "## Of a sandbox\n\nAn agent that lists a [sandbox](../sandbox.md) gets all of these. "
        "The limits shown are the defaults.\n": [
            sandbox.shell_spec(SandboxConfig()),
            *sandbox.FILE_TOOLS,
        ],
    }
    parts = [part for title, group in groups.items() for part in (title, *map(section, group))]
    return {"built-in-tools.md": "\n".join([INTRO, *parts])}
