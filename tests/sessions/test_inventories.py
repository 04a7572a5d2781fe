"""A large workspace's list of files is kept in the home, and all that needs it still works."""

import shutil

import pytest

from prime.core.events import Saved
from prime.core.home import Home
from prime.sessions.files.inventory import Inventories
from support.harness import json_lines, needs_sandbox
from support.model_server import Code

FILES = 300
EDIT = Code("n = 1\n!echo edited > src/file7.txt; rm src/file8.txt; echo new > new.txt")


@pytest.fixture(autouse=True)
def large(workspace):
    (workspace / "src").mkdir()
    for number in range(FILES):
        (workspace / f"src/file{number}.txt").write_text(f"text {number}")


def state(folder):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {str(file.relative_to(folder)): file.read_text() for file in files}


def logged_paths(harness):
    return {path for saved in harness.seen(Saved) for path in saved.files}


async def test_the_log_names_only_what_changed_through_resume_rewind_and_undo(harness, workspace):
    before = state(workspace)
    session = (await harness.run(EDIT, "Over.")).session
    (workspace / "src/file9.txt").write_text("mine")
    await harness.run(Code("!echo again > src/file10.txt"), "Over.", resume=session)
    after = state(workspace)

    assert logged_paths(harness) == {"new.txt", *(f"src/file{n}.txt" for n in (7, 8, 9, 10))}
    assert len([saved for saved in harness.seen(Saved) if saved.inventory]) == 1
    assert harness.client().rewind(session, 0).exact
    assert state(workspace) == before | {"src/file9.txt": "mine"}
    assert harness.client().rewind(session, None).exact
    assert state(workspace) == after


async def test_a_resume_after_many_edits_of_the_users_makes_a_new_list(
    harness, workspace, tmp_path
):
    session = (await harness.run(EDIT, "Over.")).session
    first = state(workspace)
    (workspace / "src").rename(workspace / "lib")
    await harness.run(Code("!echo again > lib/file7.txt"), "Over.", resume=session)

    assert len(logged_paths(harness)) == 4
    for step, expected in ((1, first), (None, state(workspace))):
        assert harness.client().fork(session, step, tmp_path / f"fork-{step}").exact
        assert state(tmp_path / f"fork-{step}") == expected
    harness.client().rewind(session, 2)
    assert (workspace / "lib/file7.txt").read_text() == "edited\n"


async def test_removing_a_session_frees_only_what_no_other_needs(
    harness, workspace, home, tmp_path
):
    before = state(workspace)
    parent = (await harness.run(EDIT, "Over.")).session
    fork = harness.client().fork(parent, 1, tmp_path / "fork").session
    assert harness.cli("sessions", "rm", parent).returncode == 0

    again = harness.client().fork(fork, 0, tmp_path / "again")
    assert not again.left and state(tmp_path / "again") == before
    assert harness.client().rewind(fork, 0).exact and state(tmp_path / "fork") == before
    harness.cli("sessions", "rm", fork, again.session)
    assert [*home.glob("inventories/*"), *home.glob("files/*")] == []


@pytest.mark.parametrize("target", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
async def test_a_conversation_needs_no_list_when_its_log_is_moved_or_exported(
    harness, workspace, home, tmp_path, monkeypatch, request, target
):
    session = (await harness.run(EDIT, "Over.")).session
    exports = [harness.cli("sessions", "export", session, "--format", f) for f in ("md", "jsonl")]
    (other := tmp_path / "other").mkdir()
    if target == "postgres":
        url = request.getfixturevalue("new_database")()
        assert harness.cli("team", "move", url).returncode == 0
        monkeypatch.setenv("PRIME_DATABASE_URL", url)
    else:
        for file in home.glob("log.db*"):
            shutil.copy(file, other)
    monkeypatch.setenv("PRIME_HOME", str(other))  # which has the log and nothing else

    for form, export in zip(("md", "jsonl"), exports, strict=True):
        assert harness.cli("sessions", "export", session, "--format", form).stdout == export.stdout
    assert "echo edited" in exports[0].stdout and "file299" not in exports[1].stdout
    fork = harness.client().fork(session, 1, tmp_path / "fork")
    assert "no longer kept" in fork.left["."] and fork.variables_expired and not fork.exact

    moved = state(workspace)
    await harness.run(Code("!echo later > src/file20.txt"), "Over.", resume=session)
    assert "echo edited" in str(harness.server.requests[-1])
    assert not harness.client().rewind(session, 2).left
    assert state(workspace) == moved
    assert not harness.client().fork(session, None, tmp_path / "later").left
    assert state(tmp_path / "later") == moved


async def test_a_rewind_takes_edits_back_though_the_list_has_gone(harness, workspace, home):
    before = state(workspace)
    session = (await harness.run(EDIT, "Over.")).session
    shutil.rmtree(home / "inventories")
    harness.client().rewind(session, 0)

    assert state(workspace) == before


@needs_sandbox
async def test_a_suite_made_from_a_session_starts_with_all_its_files(harness, server, monkeypatch):
    monkeypatch.setenv("PRIME_MODEL", "openai/scripted")
    monkeypatch.setenv("PRIME_BASE_URL", server.url)
    server.script_by_task(Count=[Code("!ls src | wc -l > count.txt"), "Ok."])
    await harness.run(task="Count them", check=f"grep -q {FILES} count.txt")

    assert "has 1 task" in harness.cli("suite", "sessions").stdout
    assert json_lines(harness.cli("eval", "mine", "--json").stdout)[0]["score"] == 1


def test_a_list_that_differs_in_one_file_shares_the_rest(home):
    Home.find().create()
    inventories = Inventories(Home.find())
    files = {f"file{number}": "ignored" for number in range(5000)}
    inventories.keep(files)
    stored = len(list(home.glob("inventories/*")))
    key = inventories.keep(files | {"file25a": "ignored"})

    assert inventories.read(key) == files | {"file25a": "ignored"}
    assert len(list(home.glob("inventories/*"))) == stored + 2


def test_a_list_of_a_later_format_counts_as_gone_and_is_left_as_it_is():
    Home.find().create()
    inventories = Inventories(Home.find())
    key = inventories.contents.put(b'{"format": 2, "tree": {}}')

    assert list(inventories.read(key)) == ["."]
    assert inventories.contents.get(key)
