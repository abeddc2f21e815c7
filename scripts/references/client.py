"""The Python client, from its signatures and docstrings. A public name without one is an error."""

import ast
import inspect
import itertools
import textwrap

from turngate import client
from turngate.client import options

from .markdown import paragraphs, table

INTRO = """# The Python client

Import these from `turngate.client`. Its `pb` has every [message of the API](api.md).
[Running turns](../backend.md) shows them in use.

`AsyncClient`, `AsyncSession` and `AsyncRun` have the same methods as `Client`, `Session` and `Run`.
Await them, except `session`, and iterate with `async for`. An `Input` is a string, or a list of
strings, `Image`s and `File`s.
"""
CLASSES = {"Client": client.AsyncClient, "Session": client.AsyncSession, "Run": client.AsyncRun}
OTHERS = ("Update", "ToolContext", "Image", "File", "TurnFailed", "TurngateError")
FUNCTIONS = (client.caller_tool, client.idempotent)


def definition(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def described(node):
    if not (docstring := ast.get_docstring(node)):
        raise SystemExit(f"{node.name} is public, so it needs a docstring")
    return paragraphs(docstring)


def function_section(function, name):
    node = definition(function)
    node.args.args = [each for each in node.args.args if each.arg != "self"]
    result = ast.unparse(node.returns)
    signature = f"{name}({ast.unparse(node.args)})" + f" -> {result}" * (result != "None")
    for asynchronous in ("'AsyncSession'", "'AsyncRun'"):
        signature = signature.replace(asynchronous, asynchronous.strip("'").removeprefix("Async"))
    wrapped = textwrap.fill(
        signature.replace("AsyncGenerator", "Generator"), 110, subsequent_indent="    "
    )
    return f"### {name}\n\n```text\n{wrapped}\n```\n\n{described(node)}\n"


def methods(kind):
    """The public ones, those of the class itself first."""
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if inspect.isfunction(member) and not name.startswith("_"):
                yield function_section(member, name)


def fields_section(kind):
    """A class that is only data, with the docstring that follows each field."""
    node, rows = definition(kind), []
    for field, after in itertools.pairwise([*node.body, None]):
        if isinstance(field, ast.AnnAssign) and not field.target.id.startswith("_"):
            meaning = paragraphs(after.value.value) if isinstance(after, ast.Expr) else ""
            rows.append((f"`{field.target.id}`", f"`{ast.unparse(field.annotation)}`", meaning))
        elif isinstance(field, ast.FunctionDef) and not field.name.startswith("_"):
            rows.append((f"`{field.name}`", f"`{ast.unparse(field.returns)}`", described(field)))
    bases = [name for name in map(ast.unparse, node.bases) if name.endswith("Options")]
    links = " and ".join(f"[`{name}`](#{name.lower()})" for name in bases)
    text = f"### {node.name}\n\n{described(node)}{f' It takes all of {links} too.' * bool(bases)}\n"
    return f"{text}\n{table(['Name', 'Type', 'Meaning'], rows)}" if rows else text


def pages():
    parts = [INTRO]
    for name, kind in CLASSES.items():
        if kind is client.AsyncClient:
            parts.append(function_section(kind.__init__, name).removeprefix("#"))
        else:
            parts.append(f"## {name}\n\n{described(definition(kind))}\n")
        parts += methods(kind)
    parts.append("## Options\n\nA method's `**options` are keyword arguments from these tables.\n")
    parts += [
        fields_section(kind) for name, kind in vars(options).items() if name.endswith("Options")
    ]
    parts.append("## Values and errors\n")
    parts += [fields_section(getattr(client, name)) for name in OTHERS]
    parts.append("## Functions\n")
    parts += [function_section(function, function.__name__) for function in FUNCTIONS]
    return {"client.md": "\n".join(parts)}
