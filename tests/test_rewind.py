"""Rewind and fork: transcript, variables and files together."""

import json
import resource
import subprocess
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from model_server import Code

import prime
from prime.agent.history import effective
from prime.core.events import Notice, Record, Rewound, Saved
from prime.core.home import Home
from prime.sessions import files, rewind
from prime.store import contents
from prime.store.database import Database
from prime.store.store import Store

FIRST = Code("n = 1\n!echo one > a.txt; mkdir d; echo x > d/b; ln -s a.txt link")
SECOND = Code("n = 2\n!echo two > a.txt; chmod +x a.txt; rm -r d link; mkdir -p e/f; touch d e/f/c")


def state(folder):
    def describe(path):
        return path.readlink() if path.is_symlink() else (path.stat().st_mode, path.read_bytes())

    found = [path for path in folder.rglob("*") if path.is_symlink() or path.is_file()]
    return {str(path.relative_to(folder)): describe(path) for path in found}


async def test_a_rewind_takes_all_back_and_can_be_undone(harness, workspace):
    (workspace / "a.txt").write_text("zero")
    subprocess.run("git init -q; git add .", shell=True, cwd=workspace, check=True)
    states = [state(workspace)]
    session = (await harness.run(FIRST, max_steps=1)).session
    states.append(state(workspace))
    await harness.run(SECOND, "Over.", task=None, resume=session)
    (workspace / "mine").write_text("made since, by the user")
    states.append(state(workspace))

    preview = harness.cli("sessions", "rewind", session, "1", "--dry-run")
    assert preview.stdout.splitlines() == [
        *["restore a.txt", "restore d/b", "restore link"],
        *["remove d", "remove e/f/c", "remove mine"],
    ]
    assert state(workspace) == states[2]
    for arguments, expected in (("0", 0), ("--undo", 2), ("1", 1)):
        assert harness.cli("sessions", "rewind", session, arguments).returncode == 0
        assert state(workspace) == states[expected]  # .git included
    assert not (workspace / "e").exists()

    assert (await harness.run(Code("done(n)"), task="Now?", resume=session)).answer == "1"
    assert "echo two" not in json.dumps(harness.server.requests[-1]["messages"])
    harness.client().rewind(session, None)
    assert state(workspace) == states[2]
    assert (await harness.run(Code("done(n)"), task="And now?", resume=session)).answer == "2"


async def test_a_fork_goes_its_own_way_and_outlives_its_parent(harness, workspace, tmp_path):
    parent = (await harness.run(FIRST, SECOND, "Over.")).session
    before = state(workspace)
    fork = harness.cli("sessions", "fork", parent, "1", "--into", "../fork").stdout.strip()
    assert harness.client().info(fork).parent == parent
    assert harness.client().usage()[0].requests == 3
    harness.client().remove(parent)
    harness.server.script(Code("!echo three > a.txt"), Code("done((n, open('d/b').read()))"))

    assert harness.cli("run", "--resume", fork).stdout == "(1, 'x\\n')\n"
    assert state(workspace) == before
    harness.client().rewind(fork, 1)
    assert (tmp_path / "fork/a.txt").read_text() == "one\n"
    with pytest.raises(prime.PrimeError, match="not empty"):
        harness.client().fork(fork, into=workspace)


async def test_a_fork_that_finds_no_room_leaves_no_session(harness, tmp_path):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))

    cells = [Code("import os; os.urandom(1500).hex()")] * 60
    parent = (await harness.run(*cells, "Over.")).session
    failed = harness.cli("sessions", "fork", parent, "--into", "../fork", preexec_fn=small_disk)

    assert "has room" in failed.stderr
    assert [each.id for each in harness.client().sessions()] == [parent]
    assert not any((tmp_path / "fork").iterdir())


async def test_what_is_ignored_or_too_large_is_left_and_named(harness, workspace, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    (workspace / ".gitignore").write_text("*.env\n!\nbuild/\n")
    (workspace / "my.env").write_text("precious")
    code = "!rm .gitignore; mkdir build; touch build/a; head -c 2000 /dev/zero > big"
    session = (await harness.run(Code(code), "Over.")).session
    plan = harness.client().rewind(session, 0)

    assert (plan.restored, plan.removed, list(plan.left)) == ([".gitignore"], ["build/a"], ["big"])
    assert (workspace / "my.env").read_text() == "precious"
    assert (workspace / "big").exists()


async def test_a_workspace_too_large_to_track_is_left_whole(harness, workspace, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILES", 2)
    session = (await harness.run(Code("!touch a b c"), "Over.")).session
    plan = harness.client().rewind(session, 0)

    assert "over 2 files" in plan.left["."]
    assert len(state(workspace)) == 3


async def test_a_link_that_a_cell_planted_is_not_followed(harness, workspace, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/b").write_text("not yours")
    session = (await harness.run(FIRST, Code("!rm -r d; ln -s ../outside d"), "Over.")).session
    harness.client().rewind(session, 1)

    assert (workspace / "d/b").read_text() == "x\n"
    assert (tmp_path / "outside/b").read_text() == "not yours"


async def test_a_rewind_that_was_cut_short_is_finished_by_the_resume(harness, monkeypatch):
    session = (await harness.run(FIRST, SECOND, "Over.")).session
    with monkeypatch.context() as crash, pytest.raises(ZeroDivisionError):
        crash.setattr(rewind, "_restore", lambda *_: 1 / 0)
        harness.client().rewind(session, 1)
    result = await harness.run(Code("done(open('a.txt').read())"), task=None, resume=session)

    assert result.answer == "one\n"


async def test_a_slow_save_delays_the_next_cell_only_so_long(harness):
    slow = """
import time
class Slow:
    def __reduce__(self): time.sleep(1); return int, ()
s = Slow()"""
    session = (await harness.run(Code(slow), Code("del s"), "Over.", save_wait=0.1)).session

    assert not harness.client().rewind(session, 1, dry_run=True).exact
    assert harness.client().rewind(session, 3, dry_run=True).exact
    assert Saved(exact=False) in harness.events


async def test_saving_goes_on_while_the_model_is_called(harness, workspace):
    waits = """
import os, time
class Waits:
    def __reduce__(self):
        while not os.path.exists("called"): time.sleep(0.01)
        return int, ()
w = Waits()"""
    replies = iter([lambda: Code(waits), lambda: (workspace / "called").touch() or "Over."])
    harness.server.answer = lambda _: next(replies)()
    await harness.run()

    assert all(saved.exact for saved in harness.seen(Saved))


async def test_a_variable_that_kills_the_kernel_when_loaded_is_given_up(harness):
    bomb = "import os\nclass Bomb:\n    def __reduce__(self): return os._exit, (9,)\nb = Bomb()"
    result = await harness.run(*map(Code, [bomb, "os._exit(1)", "done(1)"]))

    assert result.answer == "1"
    assert "all variables and background jobs are gone" in harness.server.last_message()


async def test_removing_a_session_removes_its_copies_of_files(harness, home):
    session = (await harness.run(FIRST, "Over.")).session
    assert list((home / "files").iterdir())
    harness.client().remove(session)

    assert not list((home / "files").iterdir())


def test_copies_of_files_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "KEPT_BYTES", 1_000_000)
    kept = contents.Contents(tmp_path / "files")
    for number in range(50):
        key = kept.put(bytes([number]) * 100_000)
        kept.prune()

    assert sum(file.stat().st_size for file in (tmp_path / "files").iterdir()) <= 1_000_000
    assert kept.get(key)


@given(st.lists(st.none() | st.integers(0, 30), max_size=30))
def test_after_a_rewind_the_log_reads_as_it_did_then(moves):
    records, readings = [], [[]]
    for number, to in enumerate(moves, 1):
        event = Notice("") if to is None else Rewound(min(to, number - 1), 0)
        records.append(Record("s", number, 0, event))
        readings.append([*readings[-1], records[-1]] if to is None else readings[event.to])

    assert effective(records) == readings[-1]


paths = st.sampled_from(["a", "a/b", "a/b/c", "d", "é"])
changes = st.lists(st.tuples(paths, st.sampled_from(["rm", "1", "2", "link"])), max_size=4)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(st.lists(changes, min_size=1, max_size=4), st.data())
def test_any_tree_comes_back(tmp_path_factory, steps, data):
    folder, home = tmp_path_factory.mktemp("tree"), Home.find()
    home.create()
    store = Store(Database(home.data))
    log, tracker = store.claim(store.create(folder)), files.FileTracker(folder, home, [])
    states = []
    for step in steps:
        for path, change in step:
            make = {"rm": "true", "link": f"ln -s nowhere {path}"}.get(
                change, f"echo {change} > {path}"
            )
            script = f"mkdir -p $(dirname {path}) && rm -rf {path} && {make}"
            subprocess.run(script, shell=True, cwd=folder, capture_output=True)
        log.append(tracker.saved())
        states.append(state(folder))
    to = data.draw(st.integers(1, len(steps)))
    rewind.rewind(log, log.read()[:to], tracker)

    assert state(folder) == states[to - 1]


@pytest.mark.parametrize("cause", ["tracking off", "slow first scan", "moved"])
async def test_a_folder_that_was_not_saved_is_never_emptied(harness, tmp_path, monkeypatch, cause):
    scan = files.FileTracker.scan
    if cause == "slow first scan":
        monkeypatch.setattr(files.FileTracker, "scan", lambda self: time.sleep(0.5) or scan(self))
    (harness.workspace / "mine").touch()
    settings = {"track_files": cause != "tracking off", "save_wait": 0.05}
    session = (await harness.run(FIRST, "Over.", **settings)).session
    if cause == "moved":
        harness.workspace = tmp_path / "other"
        harness.workspace.mkdir()
        (harness.workspace / "thesis").touch()
        await harness.run("Moved.", task="More", resume=session)
    before = state(harness.workspace)

    assert list(harness.client().rewind(session, 0).left) == ["."]
    assert state(harness.workspace) == before


async def test_a_fork_has_its_own_paths_the_last_files_and_names_what_it_lacks(harness, workspace):
    (workspace / ".gitignore").write_text(".env")
    (workspace / ".env").touch()
    code = Code("from pathlib import Path; out = Path('out').resolve()")
    plan = harness.client().fork((await harness.run(code, "Over.", check="touch late")).session)
    harness.server.script(Code("out.touch(); done(out)"))
    out = Path(harness.cli("run", "--resume", plan.session, "Write").stdout.strip())

    assert (out.parent / "late").exists()
    assert not (workspace / "out").exists()
    assert f"no longer {workspace}" in harness.server.last_message()
    assert list(plan.left) == [".env"]


async def test_a_file_that_cannot_be_written_back_is_reported(harness):
    cells = Code("!echo one > a"), Code("!rm a; mkdir -p a/node_modules; touch a/node_modules/x")
    plan = harness.client().rewind((await harness.run(*cells, "Over.")).session, 1)

    assert (plan.restored, list(plan.left)) == ([], ["a"])
