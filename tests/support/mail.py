"""A Python tool that takes a credential."""

import json
import logging

from turngate.tools import CredentialRefused, File, ToolContext, ToolError


def mail(context: ToolContext, how: str = "") -> object:
    """Says whose mail it read, by the start of the credential, or gives the credential away."""
    secret = context.credential
    if secret.startswith("bad"):
        raise CredentialRefused
    if how == "raise":
        logging.getLogger("mail").warning("about to use %s", secret)
        raise ValueError(f"401 for {secret!r}")
    if how == "error":
        raise ToolError(f"refused: {secret}")
    if how == "return":
        return [repr(context), json.dumps([secret]), File(secret.encode(), "token.txt")]
    return f"mail of {secret[:3]}"
