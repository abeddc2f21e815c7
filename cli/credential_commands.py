"""The commands for credentials and for the keys that encrypt them."""

import asyncio
import getpass
import sys
from typing import Annotated

import typer

from ..contracts.errors import SetupError
from .billing_commands import Format

credentials = typer.Typer(help="Put, list and delete credentials.", no_args_is_help=True)
GROUPS = {"credentials": credentials}

Name = Annotated[str, typer.Argument(metavar="NAME", help="An MCP server, a tool or a provider.")]
User = Annotated[str, typer.Option(help="Whose it is. The default is the account's.")]


@credentials.command()
def put(name: Name, user: User = "") -> None:
    """Store a secret. It is asked for, or read from standard input, and so stays out of shell history."""
    from ..contracts.text import decoded
    from .remote import with_client

    try:
        secret = (
            getpass.getpass("Secret: ") if sys.stdin.isatty() else decoded(sys.stdin.buffer.read())
        )
    except ValueError:
        raise SetupError("standard input is not UTF-8 text") from None
    with_client(lambda client: client.put_credential(name, secret, user=user), "TURNGATE_API_KEY")
    print(f"Stored {name} for {user or 'the account'}.")


@credentials.command("list")
def list_(user: User = "", output: Format = "table") -> None:
    """List one user's, or the account's own."""
    from .remote import with_client
    from .tables import print_rows

    found = with_client(lambda client: client.list_credentials(user=user), "TURNGATE_API_KEY")
    rows = [
        {
            "name": each.name,
            "kind": each.kind,
            "revoked": each.revoked,
            "create_time": each.create_time.ToJsonString(),
            "expire_time": each.expire_time.ToJsonString() if each.HasField("expire_time") else "",
        }
        for each in found
    ]
    print_rows(("name", "kind", "revoked", "create_time", "expire_time"), rows, output)


@credentials.command()
def delete(name: Name, user: User = "") -> None:
    """Delete one. No call that starts afterwards uses it."""
    from .remote import with_client

    with_client(lambda client: client.delete_credential(name, user=user), "TURNGATE_API_KEY")
    print(f"Deleted {name} of {user or 'the account'}.")


@credentials.command()
def reencrypt() -> None:
    """Encrypt all under the first of TURNGATE_SECRET_KEYS. Exits 1 if any cannot be read."""
    from ..contracts.settings import load_settings
    from ..ops import secret_keys

    result = asyncio.run(secret_keys.reencrypt(load_settings()))
    for slot, why in result.unreadable:
        print(f"UNREADABLE {slot.label}: {why}")
    print(f"{result.changed} credentials were encrypted again.")
    raise typer.Exit(int(bool(result.unreadable)))
