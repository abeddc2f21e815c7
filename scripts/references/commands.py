"""The `turngate` command, from the same definitions as its `--help`."""

from typing import Literal, get_args, get_origin

import typer

from turngate.cli.main import app

from .markdown import paragraphs, table

INTRO = """# Commands

`turngate COMMAND --help` prints the same. `turngate --version` prints the version.

Commands find the service and their keys in [variables](settings.md). Those for sessions and turns use an
account's key, `TURNGATE_API_KEY`. Those for accounts, keys, plans and sinks use `TURNGATE_ADMIN_KEY`.
`inspect`, `cancel`, `audit` and `workers` read Postgres, through `TURNGATE_DATABASE_URL`.
"""


def shown_name(parameter):
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper()
    if not parameter.help:
        raise SystemExit(f"the option {parameter.opts[0]} needs a help text")
    return ", ".join(parameter.opts + parameter.secondary_opts)


def meaning(parameter):
    notes, kind = [paragraphs(parameter.help or "")], parameter.type_descriptor.annotation
    if get_origin(kind) is Literal:
        notes.append(f"One of {', '.join(f'`{choice}`' for choice in get_args(kind))}.")
    if parameter.default:
        default = parameter.opts[0] if parameter.is_flag else parameter.default
        notes.append(f"The default is `{default}`.")
    if parameter.required and parameter.param_type_name == "option":
        notes.append("Required.")
    return " ".join(notes).strip()


def sections(command, words):
    """The command's own section, and those of the commands under it."""
    arguments = [shown_name(each) for each in command.params if each.param_type_name == "argument"]
    rows = [(f"`{shown_name(each)}`", meaning(each)) for each in command.params if meaning(each)]
    text = f"{'#' * len(words)} {' '.join(words + arguments)}\n\n{paragraphs(command.help)}\n"
    yield f"{text}\n{table(['Argument', 'Meaning'], rows)}" if rows else text
    for name, child in getattr(command, "commands", {}).items():
        yield from sections(child, [*words, name])


def pages():
    _, *parts = sections(typer.main.get_command(app), ["turngate"])
    return {"commands.md": "\n".join([INTRO, *parts])}
