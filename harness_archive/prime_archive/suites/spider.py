"""This suite has Spider's questions. The answer is a query, which must give the right rows."""

import contextlib
import itertools
import json
import marshal
import re
import sqlite3
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prime_archive.tasks import Suite, SuiteError, Task
from prime_archive.variant import digest_of
from prime_text import unfenced

Rows = list[tuple[Any, ...]]

_SPLITS = "test", "train", "test", "train", "dev"  # Databases take these in turn.
_QUERY_SECONDS = 10
_MAX_ROWS = 1_000_000
_MAX_REORDERED_COLUMNS = 6
_PROMPT = """The SQLite database {file} has these tables:
{schema}

Write one SQL query for this question: {question}
Give the query as the answer, as in done("SELECT ...")."""


def spider(directory: str) -> Suite:
    """Load the questions of dev.json, split so that no database is in two splits."""
    folder = Path(directory).expanduser().resolve()
    try:
        questions: dict[str, list[dict[str, str]]] = {}
        for each in json.loads((folder / "dev.json").read_bytes()):
            questions.setdefault(each["db_id"], []).append(each)
        names = sorted(questions, key=digest_of)
        by_database = [
            list(_tasks(folder / "database" / name / f"{name}.sqlite", questions[name], split))
            for name, split in zip(names, itertools.cycle(_SPLITS))
        ]
    except (OSError, ValueError, LookupError, TypeError, sqlite3.Error) as error:
        raise SuiteError(
            f"{folder} does not hold Spider ({error!r}). "
            "Name the folder that has dev.json and database/, as spider:DIR."
        ) from error
    # Databases take turns, so that the first tasks of a split are a fair sample of it.
    tasks = [task for turn in itertools.zip_longest(*by_database) for task in turn if task]
    return Suite(tasks, (folder,), grade)


def grade(task: Task, answer: str) -> float:
    """Return 1 if a query gives the expected rows. Their order counts if the question has one."""
    assert task.answer
    expected = _run(Path(task.start), task.answer)
    rows = _run_answer(Path(task.start), unfenced(answer), most=len(expected) + 1)
    width = len(expected[0])
    if len(rows) != len(expected) or len(rows[0]) != width:
        return 0
    arrange = list if re.search(r"\border\s+by\b", task.answer, re.I) else Counter
    orders = (
        itertools.permutations(range(width)) if width <= _MAX_REORDERED_COLUMNS else [range(width)]
    )
    reordered = ([tuple(row[at] for at in order) for row in rows] for order in orders)
    return float(any(arrange(each) == arrange(expected) for each in reordered))


def _tasks(database: Path, questions: list[dict[str, str]], split: str) -> Iterator[Task]:
    """Yield one task for each distinct query, unless many a wrong query would match its rows."""
    schema = _schema(database)
    first_asked: dict[str, tuple[int, dict[str, str]]] = {}
    for number, each in enumerate(questions):
        first_asked.setdefault(" ".join(each["query"].lower().split()), (number, each))
    # They come from easy to hard, and a hash shuffles them in the same way every time.
    for number, each in sorted(
        first_asked.values(), key=lambda pair: digest_of(pair[1]["question"])
    ):
        try:
            rows = _run(database, each["query"], most=2)
        except sqlite3.OperationalError:  # A few of the published queries do not run.
            continue
        if rows and (len(rows) > 1 or any(rows[0])):
            yield Task(
                f"{database.stem}-{number}",
                _PROMPT.format(file=database.name, schema=schema, question=each["question"]),
                answer=each["query"],
                family=database.stem,
                split=split,
                start=str(database),
            )


def _schema(database: Path) -> str:
    query = (
        "SELECT t.name, group_concat(c.name, ', ') "
        "FROM sqlite_master t, pragma_table_info(t.name) c "
        "WHERE t.type = 'table' AND t.name NOT LIKE 'sqlite%' GROUP BY t.name"
    )
    with contextlib.closing(_connect(database)) as connection:
        return "\n".join(f"{table}({columns})" for table, columns in connection.execute(query))


def _run(database: Path, query: str, most: int = _MAX_ROWS) -> Rows:
    """Run one of the suite's own queries."""
    with contextlib.closing(_connect(database)) as connection:
        connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        return connection.execute(query).fetchmany(most)


def _run_answer(database: Path, query: str, most: int) -> Rows:
    """Run a model's query in a process that can be killed. One that fails gives no rows."""
    script = Path(__file__).with_name("spider_query.py")
    try:
        ran = subprocess.run(
            [sys.executable, "-I", "-S", script, _uri(database), str(most)],
            input=query.encode(errors="replace"),
            capture_output=True,
            timeout=_QUERY_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return []
    return [] if ran.returncode else list(marshal.loads(ran.stdout))


def _uri(database: Path) -> str:
    return f"{database.as_uri()}?mode=ro&immutable=1"


def _connect(database: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(_uri(database), uri=True)
    connection.text_factory = lambda raw: raw.decode(errors="replace")  # Some hold bad UTF-8.
    return connection
