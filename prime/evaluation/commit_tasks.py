"""Tasks from a repository's history: commits whose tests go from failing to passing."""

import functools
import io
import re
import shlex
import subprocess
import tarfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from prime.core.errors import UsageError
from prime.evaluation import setup_cache
from prime.evaluation.suite_builder import SuiteBuilder, UnfitTask
from prime.evaluation.task_workspace import SetupFailed, is_test
from prime.runtime.trial_session import scratch
from prime_archive.tasks import Task

TEST = "pytest -q {tests}"
_RUNNABLE = re.compile(r"(^|/)(test_[^/]*\.py|[^/]*_test\.\w+|[^/]*\.(test|spec)\.\w+)$")
_TRAILER = re.compile(r"^[\w-]+-by:.*$", re.I | re.M)
_MOST_FILES = 20  # that a commit changes. Its message would not say enough of more
_FAILED_SETUPS = 5  # in a row


@dataclass(frozen=True)
class CommitTasks:
    repository: Path
    test: str = TEST
    setup: str | None = None  # guessed for each commit

    async def collect(
        self, collection: SuiteBuilder, limit: int, depth: int, tell: Callable[[str], None]
    ) -> int:
        """The newest first. Returns how many were added."""
        added = failures = 0
        for commit in (
            self._git("rev-list", "--min-parents=1", "--max-parents=1", f"-{depth}", "HEAD")
            .decode()
            .split()
        ):
            key = f"{self.repository.name}-{commit[:10]}"
            if key in collection.tasks or not (changed := self._candidate(commit)):
                continue
            try:
                collection.tasks[key] = task = await self._task(collection, key, commit, changed)
                added, failures = added + 1, 0
                tell(f"{key} is a task: {task.prompt.splitlines()[0]}")
            except UnfitTask as error:
                tell(f"{key} is left out: {error}")
            except SetupFailed as error:
                tell(f"{key} is left out. {error}")
                if (failures := failures + 1) >= _FAILED_SETUPS:
                    tell("Older commits are not tried. Name another command with --setup.")
                    break
            finally:
                collection.save()
            if added >= limit:
                break
        return added

    def _candidate(self, commit: str) -> list[str]:
        """The files that it adds or changes, if tests and other files are among them."""
        paths = self._changed(commit, "d")
        fits = any(map(_RUNNABLE.search, paths)) and not all(map(is_test, paths))
        return paths if fits and len(paths) <= _MOST_FILES else []

    async def _task(
        self, collection: SuiteBuilder, key: str, commit: str, paths: list[str]
    ) -> Task:
        tests = [f"./{path}" for path in paths if _RUNNABLE.search(path)]
        try:
            hidden = {p: self._file(commit, p).decode() for p in paths if is_test(p)}
        except UnicodeError:
            raise UnfitTask("a file of its tests is not text.") from None
        message = self._git("log", "-1", "--format=%B", commit).decode(errors="replace")
        prompt = f"{_TRAILER.sub('', message).strip()}\n\nMake this change. It is checked by new "
        prompt += f"tests in {', '.join(path[2:] for path in tests)}, which you cannot see."
        with scratch() as folder:
            self._unpack(f"{commit}^", folder)
            setup = setup_cache.guess(folder) if self.setup is None else self.setup
            start = collection.pack(folder)
        check = self.test.replace("{tests}", shlex.join(tests))
        task = Task(key, prompt.strip(), check=check, check_files=hidden, start=start, setup=setup)
        task = replace(task, family=self.repository.name, origin=str(self.repository))
        if (await collection.check(task)).value:
            raise UnfitTask("its tests pass without it.")
        if not (
            score := await collection.check(task, functools.partial(self._apply, commit))
        ).value:
            ending = score.feedback.rpartition("\n")[2]
            raise UnfitTask(f"its tests fail with it too. {ending}")
        return task

    def _apply(self, commit: str, folder: Path) -> None:
        for path in self._changed(commit, "D"):
            (folder / path).unlink(missing_ok=True)
        self._unpack(commit, folder)

    def _changed(self, commit: str, kinds: str) -> list[str]:
        words = "diff-tree", "-r", "-z", "--name-only", "--no-commit-id", f"--diff-filter={kinds}"
        return self._git(*words, commit).decode(errors="replace").split("\0")[:-1]

    def _unpack(self, commit: str, folder: Path) -> None:
        with tarfile.open(fileobj=io.BytesIO(self._git("archive", commit))) as tar:
            tar.errorlevel = 0  # a link that leads out of the folder is left out
            tar.extractall(folder, filter="data")

    def _file(self, commit: str, path: str) -> bytes:
        return self._git("cat-file", "blob", f"{commit}:{path}")

    def _git(self, *words: str) -> bytes:
        ran = subprocess.run(["git", "-C", self.repository, *words], capture_output=True)
        if ran.returncode:
            problem = ran.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise UsageError(f"git {words[0]} failed ({problem}). Name a repository with commits.")
        return ran.stdout
