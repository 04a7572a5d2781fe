"""Random mixes of cells, the user's edits, a second session, commits, rewinds and undos."""

import contextlib
import itertools
import random
import subprocess

import pytest

import prime
from prime.sessions.rewind_requests import steps_in
from support.harness import git
from support.model_server import Code

NAMES = ["a", "b", "d/c", "ignored.db"]
AS_USER = ["-c", "user.name=User", "-c", "user.email=u@example.org"]
PRUNE = "git reflog expire --expire=now --all; git gc -q --prune=now"
COMMIT = "git add -A; git -c user.name=A -c user.email=a@example.org commit -qm Cell --allow-empty"


class World:
    """Each line that anyone writes is unique, so a lost one is noticed."""

    def __init__(self, harness, seed):
        self.harness, self.folder, self.random = harness, harness.workspace, random.Random(seed)
        self.numbers = itertools.count()
        self.sessions = [None, None]
        self.destroyed = set()  # by a cell, which an undo may do again
        (self.folder / ".gitignore").write_text("*.db\n")
        git(self.folder, "init", "-q", "-b", "main")
        for name in NAMES * 4:
            self.user_edits(name)
        self.user_commits()

    def files(self):
        return {n: path.read_text() for n in NAMES if (path := self.folder / n).exists()}

    def users_work(self):
        log = ["git", "log", "--all", "--format=%s"]
        commits = subprocess.run(log, cwd=self.folder, capture_output=True, text=True).stdout
        lines = "".join([*self.files().values(), commits]).splitlines()
        return {line for line in lines if line.startswith("user")}

    def user_edits(self, name=None):
        file = self.folder / (name or self.random.choice(NAMES))
        file.parent.mkdir(exist_ok=True)
        lines = file.read_text().splitlines(keepends=True) if file.exists() else []
        lines.insert(self.random.randint(0, len(lines)), f"user {next(self.numbers)}\n")
        file.write_text("".join(lines))

    def user_commits(self):
        git(self.folder, "add", "-A")
        git(
            self.folder,
            *AS_USER,
            "commit",
            "-q",
            "--allow-empty",
            "-m",
            f"user {next(self.numbers)}",
        )

    def script(self):
        name, line = self.random.choice(NAMES), f"cell {next(self.numbers)}"
        write = f"mkdir -p d; echo {line}"
        return self.random.choice(
            [
                *[f"{write} >> {name}", f"sed -i '1i {line}' {name}"] * 2,
                f"{write} > {name}",
                f"rm -f {name}",
                f"mv {name} {self.random.choice(NAMES)}",
                COMMIT,
                f"git reset -q --hard HEAD~; {PRUNE}",
            ]
        )

    async def cell(self):
        which, script, seen = self.random.randrange(2), self.script(), []

        def replies():
            yield Code("pass")
            if self.random.random() < 0.5:
                self.user_edits()  # within the turn, while the model thinks
            seen.extend([self.files(), self.users_work()])
            yield Code(f"!{script}")
            yield "Over."

        remaining = replies()
        self.harness.server.answer = lambda _: next(remaining)
        result = await self.harness.run(resume=self.sessions[which])
        self.sessions[which] = result.session
        lost = seen[1] - self.users_work()
        self.destroyed |= lost
        with self.harness.client() as client:
            after = self.files()
            assert client.rewind(result.session, self.steps(result.session) - 2).exact
            assert self.files() == seen[0] and self.users_work() >= seen[1]
            client.rewind(result.session, None)
            assert self.files() == after

    def steps(self, session):
        with self.harness.client() as client:
            return steps_in(client.events(session))

    def rewind(self):
        if not (session := self.random.choice(self.sessions)):
            return
        files, work = self.files(), self.users_work()
        options = {"conflicts": self.random.choice([None, "keep", "overwrite"])}
        options["move_head"] = self.random.random() < 0.5
        with self.harness.client() as client, contextlib.suppress(prime.PrimeError):
            if self.random.random() < 0.3:
                client.rewind(session, None, before=self.random.randint(1, 6), **options)
            else:
                only = self.random.choice([None, None, "files", "conversation"])
                client.rewind(
                    session, self.random.randint(0, self.steps(session)), only=only, **options
                )
            if options["conflicts"] == "overwrite" or self.random.random() < 0.3:
                client.rewind(session, None, before=len(client.rewinds(session)))
                assert self.files() == files
        assert work - self.users_work() <= self.destroyed


@pytest.mark.parametrize("seed", range(3))
async def test_no_byte_that_the_user_wrote_is_lost(harness, seed):
    world = World(harness, seed)
    for _ in range(24):
        action = world.random.choices(
            ["cell", "rewind", "user_edits", "user_commits"], [3, 4, 2, 1]
        )
        if action == ["cell"]:
            await world.cell()
        else:
            getattr(world, *action)()

    assert any(world.sessions)
