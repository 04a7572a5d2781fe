"""git's history outlives any cell, and a rewind brings it back."""

import subprocess
import threading

import psutil
import pytest

from prime.core.events import Notice
from prime.sessions.git import backup
from prime_kernels.sandbox import repository
from support.harness import SANDBOX, alive, git, needs_sandbox, wait_until
from support.model_server import Code

SET_UP = """
git init -q -b main; mkdir part; echo 1 > part/a; git add .; git commit -qm One; git tag -am v v1
git gc -q; git checkout -qb side; echo 2 > part/b; git add .; git commit -qm Side
git checkout -q main; echo 3 > part/a; git commit -qam Two
echo 4 > part/a; git stash -qm first; echo 5 > part/a; git stash -qm second
echo staged > part/c; git add part/c; git remote add origin https://example.org/a.git
"""
PRUNE = "git reflog expire --expire=now --all; git gc -q --prune=now"
COMMON = "$(git rev-parse --git-common-dir)"


@pytest.fixture(autouse=True)
def repo(workspace, tmp_path, monkeypatch):
    (tmp_path / "gitconfig").write_text("[user]\nname = Tester\nemail = t@example.org\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    shell(workspace, SET_UP)


def shell(folder, script):
    subprocess.run(["bash", "-ec", script], cwd=folder, check=True)


def history(folder):
    git(folder, "fsck", "--no-dangling")
    asked = ["for-each-ref", "stash list", "ls-files --stage", "status -bs", "remote -v"]
    return [git(folder, *words.split()) for words in asked]


def losses(harness):
    return [each.text for each in harness.seen(Notice) if "was lost" in each.text]


@pytest.mark.parametrize(
    ("place", "script", "lost"),
    [
        ("top", "rm -rf .git", "all of it"),
        ("top", f"git branch -D side; git tag -d v1; {PRUNE}", "the branch side, the tag v1"),
        ("top", f"git stash clear; {PRUNE}", "the stash “On main: first”"),
        ("top", f"git reset -q --hard HEAD~; git stash clear; {PRUNE}", "commits of main"),
        ("top", "rm .git/index", "the index"),
        ("top", "for f in .git/{HEAD,index,packed-refs}; do echo x > $f; done", "all of it"),
        (
            "top",
            "chmod -R u+w .git/objects; for f in .git/objects/*/*; do echo > $f; done",
            "objects",
        ),
        ("subfolder", f"rm -rf {COMMON}/objects", "all of it"),
        ("worktree", f"rm -rf {COMMON}/objects", "all of it"),
        ("worktree", f"rm -rf {COMMON}/*", "all of it"),
        ("nested", "rm -rf work", "all of it"),
    ],
)
async def test_lost_history_is_told_of_at_once_and_comes_back(
    harness, workspace, tmp_path, place, script, lost
):
    folders = [workspace]
    if place == "worktree":
        git(workspace, "worktree", "add", "-q", str(tmp_path / "tree"))
        folders.append(tmp_path / "tree")
    harness.workspace = workspace / "part" if place == "subfolder" else folders[-1]
    if place == "nested":
        (harness_folder := tmp_path / "code").mkdir()
        harness.workspace, folders = harness_folder, [workspace.rename(harness_folder / "work")]
    before = [*map(history, folders)]
    session = (await harness.run(Code(f"%%bash\n{script}"), "Over.")).session
    plan = harness.client().rewind(session, 0)

    assert lost in losses(harness)[0]
    assert [*map(history, folders)] == before
    assert plan.exact and plan.git_restored


async def test_with_no_sandbox_a_removed_repository_comes_back_with_its_settings(
    harness, workspace
):
    (workspace / ".git/hooks/pre-push").write_text("#!/bin/sh")
    before = history(workspace)
    session = (await harness.run(Code("!rm -rf .git"), "Over.", sandbox="off")).session
    printed = harness.cli("sessions", "rewind", session, "0").stdout

    assert history(workspace) == before
    assert "git: restore main at" in printed
    assert (workspace / ".git/hooks/pre-push").exists()


async def test_history_comes_back_into_a_repository_that_was_made_anew(harness, workspace):
    before = history(workspace)
    cell = Code("!rm -rf .git; git init -q -b main; git add .; git commit -qm New")
    harness.client().rewind((await harness.run(cell, "Over.", sandbox="off")).session, 0)

    assert "the branch side" in losses(harness)[0]
    assert history(workspace) == before


async def test_history_comes_back_though_prime_was_killed_in_the_cell(harness, workspace):
    before = history(workspace)
    harness.server.script(Code("!rm -rf .git; touch gone; sleep 100"))
    process = harness.start("Do it")
    wait_until((workspace / "gone").exists)
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    wait_until(lambda: not alive(family))
    await harness.run("Hello.")
    [killed] = [each.id for each in harness.client().sessions() if each.status == "interrupted"]
    harness.client().rewind(killed, 0)
    (workspace / "gone").unlink(missing_ok=True)

    assert killed in losses(harness)[0]
    assert history(workspace) == before


async def test_a_clone_that_the_session_made_and_removed_stays_away(harness, workspace):
    cells = Code("!git clone -q . copy"), Code("!rm -rf copy")
    harness.client().rewind((await harness.run(*cells, "Over.")).session, 0)

    assert not (workspace / "copy").exists()


async def test_ordinary_work_loses_nothing(harness):
    script = "git commit -qm Three; git branch new; git branch -d new; git gc -q; git status"
    making = "git tag t; git stash -qu; git init -q new; git -C new commit -qm A --allow-empty"
    unmaking = "git commit -q --amend -m Four; git tag -d t; git stash drop; rm -rf new"
    await harness.run(Code(f"!{script}; touch x; {making}"), Code(f"!{unmaking}"), "Over.")

    assert not losses(harness)


async def test_a_repository_that_the_session_made_stays_and_is_named(harness, workspace):
    session = (await harness.run(Code("!git clone -q . copy"), "Over.")).session
    plan = harness.client().rewind(session, 0)

    assert ([*plan.left], plan.exact) == ([str(workspace / "copy/.git")], False)


@pytest.mark.parametrize("command", ["merge", "rebase", "cherry-pick"])
async def test_a_merge_that_a_cell_left_unfinished_is_taken_back(harness, workspace, command):
    shell(workspace, "git rm -qf part/c; echo 9 > part/b; git add .; git commit -qm Clash")
    before = git(workspace, "status"), history(workspace)
    session = (await harness.run(Code(f"!git {command} side"), "Over.")).session
    during = git(workspace, "status"), history(workspace)

    assert harness.client().rewind(session, 0, move_head=True).exact
    assert (git(workspace, "status"), history(workspace)) == before != during
    harness.client().rewind(session, None)
    assert (git(workspace, "status"), history(workspace)) == during


@needs_sandbox
async def test_the_users_commit_stays_though_a_cell_was_at_work_in_git(harness, workspace):
    def user():
        wait_until((workspace / "begun").exists)
        shell(workspace, "git commit -qm Mine; touch committed")

    threading.Thread(target=user).start()
    cell = "!git tag agent; touch begun; until [ -e committed ]; do sleep 0.01; done"
    harness.client().rewind((await harness.run(Code(cell), "Over.")).session, 0, move_head=True)

    assert git(workspace, "log", "-1", "--format=%s") == "Mine"


async def test_after_the_agents_commit_head_is_named_and_moved_only_on_request(harness, workspace):
    before = history(workspace)
    session = (await harness.run(Code("!echo 6 > part/a; git commit -qam Three"), "Over.")).session
    after = history(workspace)
    said = harness.cli("sessions", "rewind", session, "0").stderr

    assert "1 commit past" in said and "0 --move-head" in said
    assert git(workspace, "log", "-1", "--format=%s") == "Three"
    harness.cli("sessions", "rewind", session, "0", "--move-head")
    assert history(workspace) == before
    harness.client().rewind(session, None, before=1)
    assert history(workspace) == after


async def test_the_users_later_commits_and_deletions_stand(harness, workspace):
    old = git(workspace, "rev-parse", "--short=7", "main")
    session = (await harness.run(Code("!git commit -q --amend -m Other"), "Over.")).session
    shell(workspace, f"git commit -q --allow-empty -m Mine; git branch -qD side; {PRUNE}")
    harness.client().rewind(session, 0, move_head=True)

    assert git(workspace, "log", "-1", "--format=%s") == "Mine"
    assert git(workspace, "branch", "--format=%(refname:short)").split() == ["main", f"main-{old}"]
    assert git(workspace, "log", "-1", "--format=%s", f"main-{old}") == "Two"


async def test_a_commit_of_the_users_between_two_of_the_agents_stays(harness, workspace):
    commit = Code("!git commit -q --allow-empty -m Agent")
    session = (await harness.run(commit, "Over.")).session
    shell(workspace, "git commit -q --allow-empty -m Mine")
    await harness.run(commit, "Over.", resume=session)
    plan = harness.client().rewind(session, 0, move_head=True)

    assert git(workspace, "log", "-1", "--format=%s") == "Mine"
    assert "2 commits past" in plan.left["main"] and not (plan.git_ahead or plan.exact)


async def test_a_fork_never_changes_its_origins_repository(harness, workspace):
    session = (await harness.run(Code("!git branch -D side"), "Over.")).session
    before = history(workspace)
    fork = harness.client().fork(session)
    with harness.client() as client:
        client.rewind(fork.session, 0)

    assert history(workspace) == before


@needs_sandbox
async def test_a_large_pack_is_not_copied_and_cannot_be_overwritten(
    harness, workspace, home, monkeypatch
):
    for module in (backup, repository):
        monkeypatch.setattr(module, "COPIED_PACK_BYTES", 10)
    before, [pack] = history(workspace), workspace.glob(".git/objects/pack/*.pack")
    cell = Code(f"!chmod u+w {pack}; echo > {pack}; rm -rf .git")
    harness.client().rewind((await harness.run(cell, "Over.", sandbox=SANDBOX)).session, 0)

    assert pack.samefile(next(home.glob(f"repositories/*/objects/pack/{pack.name}")))
    assert history(workspace) == before


@needs_sandbox
async def test_a_rewind_follows_no_link_that_a_cell_left_in_a_repository(harness, tmp_path):
    (tmp_path / "outside").mkdir()
    cell = Code(f"!rm -r .git/refs/heads; ln -s {tmp_path}/outside .git/refs/heads")
    plan = harness.client().rewind((await harness.run(cell, "Over.")).session, 0)

    assert "is a link" in str(plan.left)
    assert not any((tmp_path / "outside").iterdir())


async def test_backups_expire(harness, workspace, home, monkeypatch):
    await harness.run("Over.")
    assert list(home.glob("repositories/*/objects"))
    monkeypatch.setattr(backup, "KEPT_SECONDS", 0)
    harness.workspace = home.parent / "other"
    harness.workspace.mkdir()
    await harness.run("Over.")

    assert not list(home.glob("repositories/*"))
