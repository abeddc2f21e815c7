"""Rendering a chat template in Jinja's sandbox, with what Hugging Face lets templates use."""

import json
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...contracts.models import ChatTemplate
from ...contracts.text import one_line
from ..protocol import Json


class BadTemplate(Exception):
    """The template does not compile, or does not take this conversation."""


class _Generation(Extension):
    """`{% generation %}` marks text for training, and means nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
)
ENVIRONMENT.filters["tojson"] = _to_json
ENVIRONMENT.globals["raise_exception"] = _refuse
ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now(UTC).strftime(pattern)


@lru_cache(maxsize=64)
def _compiled(source: str) -> Template:
    return ENVIRONMENT.from_string(source)


def render(template: ChatTemplate, messages: list[Json], **variables: object) -> str:
    """The prompt, up to where the assistant's next turn begins. Raises BadTemplate."""
    try:
        return _compiled(template.source).render(
            {"tools": None, **variables},
            messages=messages,
            add_generation_prompt=True,
            # Servers put this token before a raw prompt themselves.
            bos_token="",
            eos_token=template.eos_token,
        )
    except Exception as error:
        # A template is a program, and can fail in any way.
        line = f"line {error.lineno}: " if hasattr(error, "lineno") else ""
        raise BadTemplate(one_line(f"{line}{error}", 300)) from None
