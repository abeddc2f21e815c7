"""The lines in which turns stand after admission has refused them.

There is one line for more budget, one for each provider's slots, and one for the holds against each
budget. A line's name is stored in `turns.wait_line`.
"""

from collections.abc import Mapping

BUDGET = "budget"
HOLDS = "holds "
_PROVIDER = "provider "


def for_holds(scope: str = "account", subject: str = "") -> str:
    return f"{HOLDS}{scope} {subject}"


def for_provider(provider: str) -> str:
    return f"{_PROVIDER}{provider}"


def provider_of(line: str) -> str:
    """Empty for a line that is not for a provider's slots."""
    return line.removeprefix(_PROVIDER) if line.startswith(_PROVIDER) else ""


def for_all_holds(subjects: Mapping[str, str]) -> list[str]:
    """Given a turn's subject in each scope: the lines for the budgets that it draws on."""
    return [for_holds(scope, subject) for scope, subject in subjects.items()]
