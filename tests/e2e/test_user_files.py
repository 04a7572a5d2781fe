"""Instructions, skills, suites and settings, in the forms that people keep them in."""

import datetime
import json

import pytest

from prime.agent.instructions import find_instructions
from prime.core.errors import UsageError
from prime.core.home import Home
from prime.core.settings import load_settings
from prime.tools.mcp_servers import find_servers
from prime_archive.tasks import SuiteError, Task, grade_exactly, read_suite
from prime_skills.entry import parse
from prime_text import decode
from prime_trainer.away.calendar import busy_spans
from prime_trainer.episodes import TrainerError
from support.harness import git

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]


def write(folder, files, encoding="utf-8"):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode(encoding))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_short_text_is_decoded(encoding):
    texts = ["Señal", "Café", "déjà vu à Noël", "“5 €”", "\x1b[0m", '<meta charset="koi8-r">é']

    assert [decode(text.encode(encoding)) for text in texts] == texts


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_kind_of_file_is_decoded(home, workspace, encoding):
    servers = json.dumps({"a": {"command": "🙂"}}).replace('"a"', '"Señal"')
    files = {"config.toml": "check = 'Señal'", "mcp.json": f'{{"mcpServers": {servers}}}'}
    write(home, files, encoding)
    write(workspace, {"AGENTS.md": "Señal\r\n", "s.csv": "prompt,answer\r\nSeñal,1"}, encoding)

    assert [*find_instructions(workspace).values()] == ["Señal"]
    assert load_settings(Home.find(), workspace, {}).check == "Señal"
    assert find_servers(Home.find(), workspace).servers["Señal"].definition.command == "🙂"
    assert read_suite(workspace / "s.csv").tasks[0].prompt == "Señal"
    assert parse("Señal".encode(encoding), "name").body == "Señal"


def test_a_huge_file_is_refused_unread(home, workspace):
    home.mkdir()
    files = [home / "mcp.json", home / "config.toml"]
    for file in (*files, workspace / ".mcp.json", workspace / "AGENTS.md"):
        with file.open("wb") as huge:
            huge.truncate(3 * 1024**3)

    assert find_servers(Home.find(), workspace).problems == [
        f"{file} is over 256 KiB. Shorten it."
        for file in (home / "mcp.json", workspace / ".mcp.json")
    ]
    with pytest.raises(UsageError, match="toml is over 256 KiB"):
        load_settings(Home.find(), workspace, {})
    with pytest.raises(UsageError, match="md is over 256 KiB"):
        find_instructions(workspace)
    with pytest.raises(SuiteError, match="is over 256 MiB"):
        read_suite(home / "mcp.json")


def test_instructions_bring_in_their_imports_and_rules(workspace):
    files = {
        "CLAUDE.md": "@docs/rules.md",
        "docs/rules.md": "见\uff1a@more.txt。Ask @ann. Not `@unread.md`. @../CLAUDE.md",
        "docs/more.txt": "Use tabs.",
        ".claude/rules/api/style.md": "Be brief.",
        "CLAUDE.local.md": "Call me Bo.",
    }
    write(workspace, files | {"docs/unread.md": "No."})
    told = []

    found = find_instructions(workspace, on_problem=told.append)

    assert [*found.values()] == [*files.values()] and not told


def test_an_import_that_is_missing_or_private_is_named_and_left_out(workspace):
    git(workspace, "init", "-q")
    imports = "@gone.md @../outside.md @.env @key.txt"
    private = dict.fromkeys(["../outside.md", ".env", "key.txt"], "Private.")
    write(workspace, private | {"AGENTS.md": imports, ".gitignore": "key.txt"})
    told = []

    assert [*find_instructions(workspace, on_problem=told.append).values()] == [imports]
    gone, outside, dotted, ignored = told
    assert "not there" in gone and "outside the project" in outside
    assert "may be private" in dotted and "may be private" in ignored


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.jsonl", '{"prompt": "A, b", "answer": true}\n{"prompt": "C", "answer": 1.50}'),
        ("s.json", '[{"input": "A, b", "target": true},\n {"input": "C", "target": 1.50,},]'),
        ("s.json", '{"tasks": [{"task": "A, b", "answer": true}, {"task": "C", "answer": 1.50}]}'),
        ("s.csv", 'Question,Answer\n"A, b",true\n,\nC,1.50\n'),
        ("s.csv", "My tasks;;\n\nid;prompt;answer\n;A, b;true\n;C;1.50"),
        ("s.tsv", "prompt\tanswer\nA, b\ttrue\nC\t1.50"),
        ("s.yaml", "- {prompt: 'A, b', answer: true}\n- prompt:\xa0C\n  answer: 1.50"),
        ("s.toml", "[[t]]\nprompt = 'A, b'\nanswer = true\n[[t]]\nprompt = 'C'\nanswer = 1.50"),
        ("s.json", '{"prompt": {"0": "A, b", "1": "C"}, "answer": {"0": true, "1": 1.50}}'),
        ("s.yaml", "task-1: {prompt: 'A, b', answer: true}\ntask-2: {prompt: C, answer: 1.50}"),
        ("s.csv", "Task;Sums\n\nidx;prompt;answer;original\n0;A, b;true;x\n1;C;1.50;y"),
        ("s.csv", "| prompt | answer |\n|---|:---:|\n| A, b | true |\n| C | 1.50 |"),
    ],
    ids=range(12),
)
def test_a_suite_loads_in_each_form(tmp_path, name, text):
    write(tmp_path, {name: text})
    tasks = read_suite(tmp_path / name).tasks

    assert tasks == [Task("task-1", "A, b", answer="true"), Task("task-2", "C", answer="1.50")]
    assert grade_exactly(tasks[0], "True") == 1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("s.csv", "prompt,answer\nA, b,1", "line 2: .*Quote a cell"),
        ("s.csv", "A,1", "no header"),
        ("s.json", '[{"question": "A", "input": "B", "answer": 1}]', "Rename one to prompt"),
        ("s.xlsx", "PK", "as CSV"),
        ("s.json", '{"a": [{"task": "A"}], "b": [{"task": "B"}]}', "a and b are each a list"),
        ("s.json", '{"prompt": ["A", "B"], "answer": [1, 2]}', "each task as an object"),
    ],
    ids=range(6),
)
def test_an_unclear_suite_is_refused_with_the_remedy(tmp_path, name, text, message):
    write(tmp_path, {name: text})

    with pytest.raises(SuiteError, match=message):
        read_suite(tmp_path / name)


@pytest.mark.parametrize("empty", ["NaN", "null", '""'])
def test_an_empty_cell_of_an_exported_table_is_no_answer(tmp_path, empty):
    write(tmp_path, {"s.jsonl": f'{{"prompt": "A", "answer": {empty}, "check": "make"}}'})

    assert read_suite(tmp_path / "s.jsonl").tasks == [Task("task-1", "A", check="make")]


@pytest.mark.parametrize(
    "entry",
    [
        {"command": " run ", "args": ["now"], "env": {"A": "1"}},
        {"type": "local", "command": ["run", "now"], "environment": {"A": "1"}},
    ],
)
def test_a_server_loads_as_other_programs_write_it(home, workspace, entry):
    write(home, {"mcp.json": json.dumps({"mcpServers": {"a": entry}})})
    found = find_servers(Home.find(), workspace).servers["a"].definition

    assert (found.command, found.args, found.env) == ("run", ["now"], {"A": "1"})


@pytest.mark.parametrize(
    ("line", "remedy"), [("model = “a”", "straight quotes"), ('skills = "no"', "true or false")]
)
def test_a_mistyped_setting_is_refused_with_the_remedy(home, workspace, line, remedy):
    write(home, {"config.toml": line})

    with pytest.raises(UsageError, match=remedy):
        load_settings(Home.find(), workspace, {})


@pytest.mark.parametrize(
    "text",
    [
        "---\ndisableModelInvocation: true\n---\nShip it.",
        "```markdown\n---\ndisable-model-invocation: true\n---\nShip it.\n```",
    ],
)
def test_a_skill_stays_manual_in_each_form(text):
    skill = parse(text.encode(), "ship")

    assert skill.is_manual and skill.body == "Ship it."


def test_joined_calendars_and_free_busy_feeds_count():
    events = "BEGIN:VEVENT\nUID:1\nEND:VEVENT\n"
    events += "BEGIN:VEVENT\nUID:2\nDTSTART:20260302T080000Z\nDURATION:PT1H\nEND:VEVENT\n"
    feed = "BEGIN:VFREEBUSY\nFREEBUSY:20260302T100000Z/PT1H,20260302T120000Z/20260302T130000Z\n"
    feed += "FREEBUSY;FBTYPE=FREE:20260302T140000Z/PT1H\nEND:VFREEBUSY\n"
    text = "".join(f"BEGIN:VCALENDAR\n{each}END:VCALENDAR\n" for each in (events, feed))
    now = datetime.datetime(2026, 3, 2, tzinfo=datetime.UTC)

    hours = [(start.hour, end.hour) for start, end in busy_spans(text.encode(), now)]

    assert hours == [(8, 9), (10, 11), (12, 13)]
    with pytest.raises(TrainerError, match="cut short"):
        busy_spans(f"BEGIN:VCALENDAR\n{events}".encode(), now)
