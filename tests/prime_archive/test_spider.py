"""Spider's layout is read and graded. These questions and databases are made up."""

import contextlib
import json
import sqlite3

import pytest

from prime_archive.suites import load_suite, spider
from prime_archive.tasks import SuiteError

QUERIES = {
    "Which pets are there, and how old?": "SELECT name, age FROM pets",
    "List the pets with their ages.": "select name,  age from pets",
    "Order the pets by age.": "SELECT name FROM pets ORDER BY age",
    "Which pets are over 99?": "SELECT name FROM pets WHERE age > 99",
    "How many pets are over 99?": "SELECT count(*) FROM pets WHERE age > 99",
}


@pytest.fixture
def suite(tmp_path):
    names = [f"shop{number}" for number in range(5)]
    for name in names:
        (tmp_path / "database" / name).mkdir(parents=True)
        file = tmp_path / "database" / name / f"{name}.sqlite"
        with contextlib.closing(sqlite3.connect(file)) as database:
            database.executescript(
                "CREATE TABLE pets (name, age); INSERT INTO pets VALUES ('Rex', 9), ('Tom', 2);"
            )
    rows = [{"db_id": n, "question": q, "query": sql} for n in names for q, sql in QUERIES.items()]
    (tmp_path / "dev.json").write_text(json.dumps(rows))
    return load_suite(f"spider:{tmp_path}")


def test_it_is_split_by_database_with_no_repeated_query_or_empty_answer(suite):
    assert sorted(task.id for task in suite.tasks if task.family == "shop0") == [
        "shop0-0",
        "shop0-2",
    ]
    assert len({(task.family, task.split) for task in suite.tasks}) == 5
    assert {task.split for task in suite.tasks} == {"train", "dev", "test"}
    assert all("pets(name, age)" in t.prompt and t.answer not in t.prompt for t in suite.tasks)


@pytest.mark.parametrize(
    ("task", "answer", "score"),
    [
        ("shop0-0", "SELECT age, name FROM pets ORDER BY age;", 1),
        ("shop0-0", "```sql\nSELECT * FROM pets\n```", 1),
        ("shop0-0", "SELECT name FROM pets", 0),
        ("shop0-0", "SELECT * FROM pets UNION ALL SELECT * FROM pets", 0),
        ("shop0-0", "Rex is 9, and Tom is 2.", 0),
        ("shop0-0", "", 0),
        ("shop0-2", "SELECT name FROM pets ORDER BY name DESC", 1),
        ("shop0-2", "SELECT name FROM pets ORDER BY age DESC", 0),
    ],
)
def test_a_query_passes_if_it_gives_the_rows(suite, task, answer, score):
    [task] = [each for each in suite.tasks if each.id == task]

    assert suite.grade(task, answer) == score


def test_an_answer_can_neither_write_nor_run_for_ever(suite, tmp_path, monkeypatch):
    monkeypatch.setattr(spider, "_QUERY_SECONDS", 1)
    endless = f"SELECT count(*) FROM {', '.join(['pets'] * 40)}"
    writes = [f"ATTACH '{tmp_path}/new' AS x", f"VACUUM INTO '{tmp_path}/new'", "DELETE FROM pets"]
    huge = "SELECT zeroblob(900000000), zeroblob(900000000) FROM pets"
    task = suite.tasks[0]

    assert [suite.grade(task, each) for each in (endless, huge, *writes)] == [0] * 5
    assert not (tmp_path / "new").exists()
    assert suite.grade(task, task.answer) == 1


def test_another_folder_is_refused_with_a_remedy(tmp_path):
    with pytest.raises(SuiteError, match=r"has dev\.json and database/"):
        load_suite(f"spider:{tmp_path}")
