"""Connect to the databases that a spec names. Queries on one database share a transaction, and so see one moment."""

import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from etl.errors import InputError
from etl.masking import MASK, without_secrets
from etl.options import OptionError
from etl.sources.copied.format import SQLITE_MAGIC
from etl.sources.sql import postgres, sqlite
from etl.sources.sql.query import DatabaseError, Query
from etl.storage.filesystems import absolute

# SQLAlchemy's addresses name its driver after a plus.
_POSTGRES_ADDRESS = re.compile(r"postgres(ql)?(\+\w+)?://", re.I)
_POSTGRES_KEYWORDS = re.compile(r"(host|hostaddr|port|dbname|user|password|service|sslmode)\s*=")
_SQLITE_ADDRESS = re.compile(r"sqlite(\+\w+)?:///")


class Databases(ExitStack):
    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder
        self._open: dict[str, Any] = {}

    def query(self, connection: str, sql: str) -> Query:
        """Raises OptionError or DatabaseError."""
        connection = connection.strip()
        if match := _POSTGRES_ADDRESS.match(connection):
            connection = f"postgresql://{connection[match.end() :]}"
        if match or _POSTGRES_KEYWORDS.match(connection):
            return postgres.PostgresQuery(self._connected(postgres.connect, connection), sql)
        if not (path := sqlite_path(connection, self._folder)):
            # Whatever it is may hold a password, so it is not quoted.
            raise OptionError(
                "connection",
                "this is neither a `postgresql://` address nor the path of a local SQLite file that can be read.",
            )
        return sqlite.SqliteQuery(self._connected(sqlite.connect, path), sql)

    def _connected(self, connect: Callable[[str], Any], address: str) -> Any:
        if address not in self._open:
            try:
                self._open[address] = self.enter_context(connect(address))
            except DatabaseError as error:
                raise DatabaseError(_without_login(str(error), address)) from None
        return self._open[address]


def sqlite_path(connection: str, folder: str = ".") -> str | None:
    """The SQLite file that a connection names, if it names one that is there."""
    with (
        suppress(OSError, InputError),
        Path(path := absolute(_SQLITE_ADDRESS.sub("", connection), folder)).open("rb") as file,
    ):
        return path if file.read(len(SQLITE_MAGIC)) == SQLITE_MAGIC else None
    return None


def _without_login(message: str, address: str) -> str:
    """libpq takes a part of a password that is not escaped for a host, a port or an option, and then quotes it."""
    if "@" in address or "password" in address:
        has_quote = '"' in address or "%22" in address
        message = re.sub('".*"' if has_quote else '"[^"]*"', f'"{MASK}"', message)
    return without_secrets(message, address)
