"""This script runs a query that a model wrote, with little memory and no right to write.

Its arguments are a database's URI and the most rows to read. The query comes on stdin, and the
rows go to stdout in `marshal`'s format.
"""

import contextlib
import marshal
import resource
import sqlite3
import sys

_MEMORY_BYTES = 1024**3
_READING = sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION


def _authorize(action: int, *_: object) -> int:
    return sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY


def main() -> None:
    uri, most = sys.argv[1:]
    with contextlib.suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    connection = sqlite3.connect(uri, uri=True)
    connection.text_factory = lambda raw: raw.decode(errors="replace")
    connection.set_authorizer(_authorize)
    rows = connection.execute(sys.stdin.buffer.read().decode()).fetchmany(int(most))
    marshal.dump(rows, sys.stdout.buffer)


if __name__ == "__main__":
    main()
