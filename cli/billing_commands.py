"""The arguments of the commands for accounts, grants, plans, keys, limits, sinks and usage."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from .amounts import micros_of

accounts = typer.Typer(help="Create, change and show accounts.", no_args_is_help=True)
keys = typer.Typer(help="Create, list and revoke API keys.", no_args_is_help=True)
limits = typer.Typer(help="Set, list and delete limits.", no_args_is_help=True)
sinks = typer.Typer(help="Show and replay sinks.", no_args_is_help=True)
grants = typer.Typer(help="List and void an account's grants of credit.", no_args_is_help=True)
plans = typer.Typer(help="Put, show and list plans.", no_args_is_help=True)
GROUPS = {
    "accounts": accounts,
    "grants": grants,
    "plans": plans,
    "keys": keys,
    "limits": limits,
    "sinks": sinks,
}


def _micros(dollars: str) -> int:
    try:
        return micros_of(dollars)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(f"{text}-01" if len(text) == len("2026-01") else text)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise typer.BadParameter(
            f"{text!r} is not like 2026-01, 2026-01-31 or 2026-01-31T12:00Z"
        ) from None


def _dollars_option(meaning: str) -> Any:
    return typer.Option(parser=_micros, metavar="DOLLARS", help=meaning)


def _time_option(meaning: str) -> Any:
    return typer.Option(
        parser=_moment, metavar="TIME", help=f"{meaning} ISO 8601, in UTC by default."
    )


Account = Annotated[str, typer.Argument(metavar="ACCOUNT")]
Dollars = Annotated[int, typer.Argument(parser=_micros, metavar="DOLLARS")]
RequestId = Annotated[str, typer.Option(help="Makes the command safe to repeat.")]
Reason = Annotated[str, typer.Option(help="Goes into the ledger.")]
Allowed = Annotated[
    str | None,
    typer.Option(metavar="NAME,...", help="The only ones that it may use. '' is all unrestricted."),
]
Format = Annotated[
    Literal["table", "json", "csv"], typer.Option("--format", help="How to print it.")
]


def _terms(
    context: typer.Context,
    account: Account,
    plan: Annotated[str | None, typer.Option(help="Its plan. '' takes it off its plan.")] = None,
    anniversary: Annotated[
        datetime | None, _time_option("An earlier time, from which its plan's months count.")
    ] = None,
    credit_line: Annotated[
        int | None, _dollars_option("How far its balance may go below zero.")
    ] = None,
    markup_percent: Annotated[
        str | None, typer.Option(help="Added to the cost of its calls. '' is the plan's.")
    ] = None,
    low_balance: Annotated[
        int | None, _dollars_option("Falling below this makes a `low_balance` event.")
    ] = None,
    max_concurrent_calls: Annotated[
        int | None,
        typer.Option(min=0, max=2**31 - 1, help="Its model calls in flight. 0 is no cap."),
    ] = None,
    artifact_quota_bytes: Annotated[
        int | None, typer.Option(min=0, max=2**62, help="How much it may store in S3.")
    ] = None,
    models: Allowed = None,
    tools: Allowed = None,
) -> None:
    terms = {
        "plan": plan,
        "anniversary": anniversary,
        "credit_line_micros": credit_line,
        "markup_percent": markup_percent,
        "low_balance_micros": low_balance,
        "max_concurrent_calls": max_concurrent_calls,
        "artifact_quota_bytes": artifact_quota_bytes,
    }
    from . import billing_calls

    access = {
        kind: [name.strip() for name in names.split(",") if name.strip()]
        for kind, names in (("models", models), ("tools", tools))
        if names is not None
    }
    billing_calls.put_account(account, terms, access, is_new=context.info_name == "create")


accounts.command("create", help="Create an account.")(_terms)
accounts.command("update", help="Change an account's terms.")(_terms)


@accounts.command("list")
def list_accounts(output: Format = "table") -> None:
    """Show every account's balance and terms."""
    from . import billing_calls

    billing_calls.list_accounts(output)


@accounts.command()
def grant(
    account: Account,
    dollars: Dollars,
    effective: Annotated[datetime | None, _time_option("When it joins the balance.")] = None,
    expires: Annotated[datetime | None, _time_option("When it expires.")] = None,
    priority: Annotated[
        int, typer.Option(min=-(2**31), max=2**31 - 1, help="The lowest is spent first.")
    ] = 0,
    request_id: RequestId = "",
) -> None:
    """Add credit. By default it counts from now on, and never expires."""
    from . import billing_calls

    billing_calls.grant(account, dollars, effective, expires, priority, request_id)


@accounts.command()
def statement(
    account: Account,
    month: Annotated[str, typer.Option(help="Such as 2026-12. The default is this one.")] = "",
    output: Format = "table",
) -> None:
    """Show how the balance changed in a UTC month."""
    from . import billing_calls

    billing_calls.statement(account, month, output)


@accounts.command(context_settings={"ignore_unknown_options": True})
def adjust(account: Account, dollars: Dollars, reason: Reason, request_id: RequestId = "") -> None:
    """Move a balance up or down."""
    from . import billing_calls

    billing_calls.adjust(account, dollars, reason, request_id)


@accounts.command()
def refund(
    account: Account,
    model_call: str,
    reason: Reason,
    dollars: Annotated[
        int | None, _dollars_option("The default is all that has not been refunded.")
    ] = None,
    request_id: RequestId = "",
) -> None:
    """Give back what a call to a model or a tool was charged, or some of it."""
    from . import billing_calls

    billing_calls.refund(account, model_call, dollars, reason, request_id)


@grants.command("list")
def list_grants(account: Account, output: Format = "table") -> None:
    """Show an account's grants, and what is left of each."""
    from . import billing_calls

    billing_calls.list_grants(account, output)


@grants.command()
def void(grant_id: str) -> None:
    """Make a grant expire now."""
    from . import billing_calls

    billing_calls.void_grant(grant_id)


@plans.command("put")
def put_plan(file: Annotated[Path, typer.Argument(help="TOML, or - for standard input.")]) -> None:
    """Create a plan, or replace the one of its name."""
    from . import billing_calls

    billing_calls.put_plan(file)


@plans.command("show")
def show_plan(name: str) -> None:
    """Print a plan as JSON, which `put` reads too."""
    from . import billing_calls

    billing_calls.show_plan(name)


@plans.command("list")
def list_plans(output: Format = "table") -> None:
    """Show every plan."""
    from . import billing_calls

    billing_calls.list_plans(output)


@keys.command("create")
def create_key(
    account: Account,
    name: Annotated[str, typer.Option(help="Says what it is for.")] = "",
    expires: Annotated[datetime | None, _time_option("When it expires.")] = None,
    scope: Annotated[
        list[str] | None, typer.Option(help="turns or billing. Repeatable. The default is both.")
    ] = None,
) -> None:
    """Print a new key. It is shown only this once."""
    from . import billing_calls

    billing_calls.create_key(account, name, expires, scope or [])


@keys.command("list")
def list_keys(account: Account, output: Format = "table") -> None:
    """Show an account's keys."""
    from . import billing_calls

    billing_calls.list_keys(account, output)


@keys.command()
def revoke(key_id: str) -> None:
    """Revoke a key."""
    from . import billing_calls

    billing_calls.revoke_key(key_id)


@limits.command("set")
def set_limit(
    account: Account,
    meter: Literal["cost", "tokens", "turns"],
    amount: Annotated[str, typer.Argument(help="Dollars for cost, otherwise a count.")],
    per: Annotated[
        Literal["day", "month"] | None, typer.Option(help="Not for a session or a turn.")
    ] = None,
    workspace: Annotated[str | None, typer.Option(help="Limit this workspace.")] = None,
    user: Annotated[str | None, typer.Option(help="Limit this user.")] = None,
    session: Annotated[str | None, typer.Option(help="Limit this session's cost.")] = None,
    turn: Annotated[str | None, typer.Option(help="Limit this turn's cost.")] = None,
) -> None:
    """Limit the account, or one workspace, user, session or turn of it. '*' is each one."""
    given = {"workspace": workspace, "user": user, "session": session, "turn": turn}
    scopes = [(scope, subject) for scope, subject in given.items() if subject is not None]
    if len(scopes) > 1:
        raise typer.BadParameter("give only one of --workspace, --user, --session and --turn")
    if meter != "cost" and not (amount.isdecimal() and len(amount) < 19):
        raise typer.BadParameter(f"{amount!r} is not a count")
    count = _micros(amount) if meter == "cost" else int(amount)
    from . import billing_calls

    billing_calls.set_limit(account, *(scopes or [("account", "")])[0], meter, per, count)


@limits.command("list")
def list_limits(account: Account, output: Format = "table") -> None:
    """Show an account's limits, and how much of each is used."""
    from . import billing_calls

    billing_calls.list_limits(account, output)


@limits.command("delete")
def delete_limit(account: Account, limit_id: str) -> None:
    """Delete a limit."""
    from . import billing_calls

    billing_calls.delete_limit(account, limit_id)


@sinks.command("list")
def list_sinks() -> None:
    """Show each sink's lag, last error and parked events."""
    from . import billing_calls

    billing_calls.list_sinks()


@sinks.command()
def replay(
    name: str, since: Annotated[datetime, _time_option("Of the first event to send.")]
) -> None:
    """Deliver everything from a point in time again, parked events included."""
    from . import billing_calls

    billing_calls.replay(name, since)


def usage(
    account: Annotated[str, typer.Option(help="The default is all that the key can see.")] = "",
    by: Annotated[
        list[str] | None,
        typer.Option(
            help="Group by day, month, account, model, tool, agent, purpose, workspace, user or session."
        ),
    ] = None,
    since: Annotated[datetime | None, _time_option("The start of the period.")] = None,
    until: Annotated[datetime | None, _time_option("Its end, which is left out.")] = None,
    output: Format = "table",
) -> None:
    """Show totals of usage, by default for this month."""
    groups = [name for names in by or [] for name in names.split(",")]
    from . import billing_calls

    billing_calls.usage(account, groups, since, until, output)
