"""Taking what is the operator's out of text from outside, before a tenant or a model reads it."""

import re
from collections.abc import Iterable

HIDDEN = "[hidden]"
# A shorter value, such as "1" or "true", is no secret and would be found everywhere.
_SHORTEST_SECRET = 8
_LOGIN_IN_URL = re.compile(r"(?<![a-z0-9+.-])[a-z][a-z0-9+.-]{0,30}://[^\s/@]{1,512}@\S*", re.I)
_NAMED_SECRET = re.compile(
    r"""(password|passwd|pwd|secret|token|api[_-]?key)(=|["']:\s?)("[^"]*"|'[^']*'|[^\s;&,]+)""",
    re.I,
)
_PLACES_AND_OWNERS = re.compile(
    "|".join(
        (
            # URLs, e-mail addresses, IP addresses, host names, and paths of files.
            r"\b[a-z][a-z0-9+.-]{0,30}://\S+",
            r"[\w.+-]{1,64}@[\w.-]+",
            r"\b\d{1,3}(\.\d{1,3}){3}(:\d+)?",
            r"\[[0-9a-f]*:[0-9a-f:]+\](:\d+)?",
            r"\b[a-z][\w.-]{0,253}:\d{4,5}\b",
            r"\b([a-z0-9-]{1,63}\.){1,8}(internal|local|svc|corp|lan|com|net|org|io|ai|dev|cloud)\b",
            r"(?<![\w#/])/[\w.-]+(/[\w.-]+)+",
            # Vendors' ids of organisations, projects, keys, fine-tuned models and resources.
            r"\b(org|proj|team|acct|user|wrkspc|sk|gsk|xai)[-_][\w*-]{8,}",
            r"\b(ft:|arn:|projects/|accounts/)[^\s'\"`]+",
            r"\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b",
            r"\b(organi[sz]ation|project|team|account|deployment) (id )?['\"`][^'\"`]{1,200}['\"`]",
        )
    ),
    re.IGNORECASE,
)


def without_secrets(text: str, secrets: Iterable[str] = ()) -> str:
    """Without these values, any URL that has a login in it, and any setting named like a secret."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    return _NAMED_SECRET.sub(rf"\1\2{HIDDEN}", _LOGIN_IN_URL.sub(HIDDEN, text))


def without_operator_details(text: str, secrets: Iterable[str] = ()) -> str:
    """Also without what looks like an address, a path or a vendor's id for its customer."""
    return _PLACES_AND_OWNERS.sub(HIDDEN, without_secrets(text, secrets))
