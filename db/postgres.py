"""PostgreSQL's URLs and connections. Nothing here outlasts a transaction, so PgBouncer may pool by transaction."""

import codecs
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urlencode

from .errors import SetupError

try:
    import psycopg
    from psycopg.types.string import StrDumperUnknown
except ImportError:
    raise SetupError("PostgreSQL's driver is missing; run `pip install 'psycopg[binary]'`") from None

_DEFAULTS = {"connect_timeout": 5, "keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3}
_SECRET = re.compile("password|secret|^scram_")
# libpq ends a password at an unescaped @ or /, and would take the rest for the address, which messages show.
_LOGIN = re.compile(r"^([^:/?]*):((?:(?![?&]\w+=).)*)@", re.DOTALL)


def parse(after_scheme: str) -> tuple[str, dict[str, str]]:
    """The URL without its secrets, and those by libpq's keywords. An error quotes no part of it."""
    escaped = _LOGIN.sub(lambda login: f"{_quoted(unquote(login[1]))}:{_quoted(unquote(login[2]))}@", after_scheme)
    try:
        given = {key: str(value) for key, value in psycopg.conninfo.conninfo_to_dict(f"postgresql://{escaped}").items()}
    except (psycopg.Error, UnicodeError) as error:
        cause = str(error).partition('"')[0].strip(": ") if isinstance(error, psycopg.Error) else "it is not UTF-8"
        raise ValueError(f"the database URL is malformed: {cause}") from None
    secrets = {key: given.pop(key) for key in list(given) if _SECRET.search(key)}
    if not re.fullmatch(r"[\d,]*", given.get("port", "")):
        raise ValueError("the database URL is malformed: its port is not a number, or @HOST is missing")
    if any("=" in given.get(key, "") for key in ("user", "host", "dbname")):
        raise ValueError("the database URL is malformed: its options must follow /NAME?, with & between them")
    return _url(given), secrets


def connect(url: str, secrets: Mapping[str, str], *, write: bool) -> psycopg.Connection[Any]:
    settings: dict[str, Any] = {**_DEFAULTS, **psycopg.conninfo.conninfo_to_dict(url), **secrets}
    settings["client_encoding"] = "UTF8"  # From an SQL_ASCII database, text would otherwise come as bytes.
    connection = psycopg.connect(**settings, prepare_threshold=None)
    connection.read_only = not write
    # Whatever the server's default: at a stricter level, two writers of one row would fail instead of taking turns.
    levels = psycopg.IsolationLevel
    connection.isolation_level = levels.READ_COMMITTED if write else levels.REPEATABLE_READ
    if (encoding := connection.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
        connection.adapters.register_dumper(str, _escaping_dumper(str(encoding)))
    return connection


def _escaping_dumper(encoding: str) -> type[StrDumperUnknown]:
    """Sends what the database's encoding lacks as backslash escapes, so that a compiler's message can be stored."""
    try:
        codec = codecs.lookup(encoding.replace("WIN", "cp")).name
    except LookupError:
        codec = "ascii"

    class Dumper(StrDumperUnknown):
        def dump(self, text: str) -> Any:
            return super().dump(text.encode(codec, "backslashreplace").decode(codec))

    return Dumper


def _url(given: Mapping[str, str]) -> str:
    options = dict(given)
    user = f"{_quoted(options.pop('user'))}@" if "user" in options else ""
    address = ""
    if re.fullmatch(r"[\w.-]+", options.get("host", "")):  # Lists, sockets and IPv6 addresses stay among the options.
        address = options.pop("host") + (f":{options.pop('port')}" if "port" in options else "")
    name = _quoted(options.pop("dbname", ""))
    return f"postgresql://{user}{address}/{name}?{urlencode(options, safe='/,', quote_via=quote)}".rstrip("?")


def _quoted(part: str) -> str:
    return quote(part, safe="")
