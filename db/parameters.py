"""Reading a Postgres connection string into libpq's parameters.

Hosted services print strings for many drivers. Other drivers' parameters are translated where
they mean something here. Errors never quote a value, which could be part of a password.
"""

import os
import re
from configparser import ConfigParser
from configparser import Error as ConfigError
from urllib.parse import unquote

Parameters = dict[str, str]

_URL = re.compile(
    r"(?:jdbc:)?postgres(?:ql)?(?:\+\w+)?://"
    # Azure's user names contain an @, so the credentials end at the last one.
    r"(?:(?P<credentials>[^/?]*|[^/]*)@)?"
    r"(?P<hosts>[^/?]*)"
    r"(?:/(?P<dbname>[^?@]*))?"
    r"(?:\?(?P<query>.*))?"
)
_HOST = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:\[\]]*))(?::(?P<port>[0-9]*))?")
_PAIR = re.compile(r"(\w+)\s*=\s*(?:'((?:\\.|[^'\\])*)'|((?:\\.|[^\s'\\])*))(?:\s+|$)")
_MALFORMED = (
    "it must look like postgresql://user:password@host:port/database?name=value, "
    "with special characters percent-encoded"
)
_SYNONYMS = {
    "database": "dbname",
    "currentSchema": "schema",
    "ApplicationName": "application_name",
    "channelBinding": "channel_binding",
    "prepared_statement_cache_size": "statement_cache_size",
}
_SSL_MODES = {"true": "require", "1": "require", "no-verify": "require", "false": "disable"}
# asyncpg reads libpq's other variables itself.
_VARIABLES = {
    "host": "PGHOST",
    "port": "PGPORT",
    "options": "PGOPTIONS",
    "application_name": "PGAPPNAME",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "sslmode": "PGSSLMODE",
    "sslrootcert": "PGSSLROOTCERT",
    "sslcrldir": "PGSSLCRLDIR",
    "channel_binding": "PGCHANNELBINDING",
    "gssencmode": "PGGSSENCMODE",
    "require_auth": "PGREQUIREAUTH",
}


def read_parameters(text: str) -> Parameters:
    """From a URL or `name=value` pairs, then the service file, then `PG*`. Raises ValueError."""
    text = text.strip()
    written = _from_pairs(text) if re.match(r"\w+\s*=", text) else _from_url(text)
    given = _in_libpq_terms({name: value for name, value in written.items() if value})
    service = given.pop("service", None) or os.environ.get("PGSERVICE")
    from_environment = {
        name: value for name, variable in _VARIABLES.items() if (value := os.environ.get(variable))
    }
    return from_environment | (_from_service(service) if service else {}) | given


def _from_url(text: str) -> Parameters:
    if not (url := _URL.fullmatch(text)):
        raise ValueError(_MALFORMED)
    hosts, ports = [], []
    for address in url["hosts"].split(","):
        if not (found := _HOST.fullmatch(address)):
            raise ValueError(_MALFORMED)
        hosts.append(found["ipv6"] or found["name"])
        ports.append(found["port"] or "")
    user, _, password = (url["credentials"] or "").partition(":")
    encoded = {
        "user": user,
        "password": password,
        "host": ",".join(hosts),
        "port": ",".join(ports) if any(ports) else "",
        "dbname": url["dbname"] or "",
    }
    for pair in filter(None, (url["query"] or "").split("&")):
        name, equals, value = pair.partition("=")
        if not (equals and re.fullmatch(r"[\w.-]+", name)):
            raise ValueError(_MALFORMED)
        encoded[name] = value
    if options := encoded.get("options"):
        # To libpq a plus is a plus, but form encoders write one for the spaces around `-c`.
        encoded["options"] = re.sub(r"(?<=-c)\+|\+(?=-)", " ", options)
    return {name: unquote(value) for name, value in encoded.items()}


def _from_pairs(text: str) -> Parameters:
    if _PAIR.sub("", text):
        raise ValueError("it must be a URL, or name=value pairs with any spaces in single quotes")
    return {
        name: re.sub(r"\\(.)", r"\1", quoted or bare) for name, quoted, bare in _PAIR.findall(text)
    }


def _from_service(service: str) -> Parameters:
    path = os.environ.get("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf")
    services = ConfigParser(interpolation=None)
    try:
        services.read(path)
        return dict(services.items(service))
    except ConfigError:
        raise ValueError(f"its service cannot be read from {path}") from None


def _in_libpq_terms(written: Parameters) -> Parameters:
    given = {_SYNONYMS.get(name, name): value for name, value in written.items()}
    # JDBC, node-postgres and SQLAlchemy say `ssl`.
    ssl = given.pop("ssl", None)
    if given.pop("requiressl", None) == "1":
        ssl = "require"
    if mode := given.get("sslmode", ssl):
        given["sslmode"] = _SSL_MODES.get(mode.lower(), mode.lower())
    return given
