"""Tasks from the user's own sessions: those with a check, or a result that was accepted."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from prime.agent.history import effective
from prime.core import events as e
from prime.core.home import Home
from prime.evaluation import setup_cache
from prime.evaluation.suite_builder import SuiteBuilder, UnfitTask
from prime.evaluation.task_workspace import SetupFailed, is_checker
from prime.learning.episode import Episode, read_episodes
from prime.learning.models import LearningModels
from prime.library.redaction import redact
from prime.runtime.trial_session import scratch
from prime.sessions.files.entries import content_key, is_shown, project_files
from prime.sessions.fork import lay_out
from prime.store.file_contents import FileContents
from prime.store.store import SessionInfo, Store
from prime_archive.tasks import Task

PREFIX = "session-"
_ANSWER_CHARACTERS = 100  # a longer answer is prose, which no other run would repeat
_VARIATIONS = 3
_COMPARE = """import json, pathlib, sys
for name, wanted in json.load(open("accepted.json")).items():
    path = pathlib.Path(name)
    if (path.read_text("utf-8").strip() if path.is_file() else None) != (wanted and wanted.strip()):
        sys.exit(f"{name} differs from what the user accepted.")
"""


@dataclass(frozen=True)
class SessionTasks:
    store: Store
    home: Home
    setup: str | None = None  # guessed for each session
    prunes: bool = True  # the tasks of sessions that have been removed
    again: bool = False  # whether to look at sessions that were left out before

    async def collect(
        self, collection: SuiteBuilder, models: LearningModels, tell: Callable[[str], None]
    ) -> int:
        """Returns how many were added."""
        sessions, tasks = {PREFIX + info.id: info for info in self.store.latest()}, collection.tasks
        for key in [k for k, t in tasks.items() if self.prunes and k.startswith(PREFIX)]:
            if (tasks[key].source or key) not in sessions:
                del tasks[key]
        before = len(tasks)
        for key, info in sessions.items():
            judged = key not in tasks and self.store.read(info.id, "checked", "rated", limit=1)
            known = collection.left_out.get(key) == info.updated and not self.again
            if not judged or known or info.parent or info.status == "running":
                continue
            try:
                task = await self._task(collection, key, info)
                tasks |= {each.id: each for each in (task, *await _vary(task, info, models))}
                collection.save()
            except (UnfitTask, SetupFailed) as error:
                tell(f"{key} is left out. {error}")
                collection.left_out[key] = info.updated
        collection.save()
        return len(tasks) - before

    async def _task(self, collection: SuiteBuilder, key: str, info: SessionInfo) -> Task:
        log, workspace = self.store.read(info.id), Path(info.workspace)
        records = effective(log)
        first = next((r.number for r in records if isinstance(r.event, e.Replied)), 0)
        asked = [
            r.event for r in records if r.number < first and isinstance(r.event, e.UserMessage)
        ]
        if len(asked) != 1 or asked[0].inputs:
            raise UnfitTask("It did not begin with one message and no inputs.")
        files = project_files(past := log[:first], workspace, self.home)
        saved = any(isinstance(r.event, e.Saved) and r.event.workspace for r in past)
        with scratch() as folder:
            if not (saved and lay_out(past, workspace, folder, self.home)):
                raise UnfitTask("Not all of its starting files were kept.")
            setup = setup_cache.guess(folder) if self.setup is None else self.setup
            task = Task(key, asked[0].text, start=collection.pack(folder), setup=setup)
        episodes = self._first_task(info.id, read_episodes(records, redact))
        said = [
            s.text for each in episodes for s in each.signals if s.kind == "rating" and not s.good
        ]
        feedback = " ".join(filter(None, said)) or " ".join(each.task for each in episodes[1:])
        task = replace(task, feedback=feedback, origin=info.workspace)
        # It was corrected, so it has been learned from.
        task = replace(task, split="train") if feedback else task
        checks = [r.event for r in records if isinstance(r.event, e.Checked)]
        if checks and episodes[0].checks:
            task = replace(task, check=checks[0].command)
        else:
            task = self._as_accepted(task, episodes[-1], log, files, workspace)
        if task.check and (await collection.check(task)).value:
            raise UnfitTask("Its check passes before any work is done.")
        if True in episodes[0].checks and episodes[0].ended:
            return await self._passable(collection, task, log[: episodes[0].ended], workspace)
        return task

    async def _passable(
        self, collection: SuiteBuilder, task: Task, log: list[e.Record], workspace: Path
    ) -> Task:
        """Its check must pass on the session's own work, which may have been on tests."""
        saves = [record.event for record in log if isinstance(record.event, e.Saved)]
        edited = sorted(
            {
                path
                for save in saves
                for path in save.replaced
                if is_shown(save.replaced[path], save.files[path])
            }
        )
        end = project_files(log, workspace, self.home)

        def work(folder: Path) -> None:
            for path in (path for path in edited if path not in end):
                (folder / path).unlink(missing_ok=True)
            lay_out(log, workspace, folder, self.home)

        tests = tuple(path for path in edited if is_checker(path, task.check or ""))
        for each in [task, *([replace(task, editable=tests)] if tests else [])]:
            if (await collection.check(each, work)).value:
                return each
        raise UnfitTask(
            "Its check fails in a fresh folder, even on the session's own work. Try --setup."
        )

    def _first_task(self, session: str, episodes: list[Episode]) -> list[Episode]:
        """The first turn, and those that corrected it."""
        lessons = {
            hint.episode for hint in self.store.lessons.hints(session=session, source="user")
        }
        for at, episode in enumerate(episodes):
            if episode.outcome == 1 or (episode.outcome is None and episode.number not in lessons):
                return episodes[: at + 1]
        return episodes

    def _as_accepted(
        self, task: Task, last: Episode, log: list[e.Record], start: dict[str, str], workspace: Path
    ) -> Task:
        if last.outcome != 1 or not last.ending:
            raise UnfitTask("Its first task has no check, and no result of it was rated good.")
        end = project_files(log[: last.ended], workspace, self.home)
        keys = {p: content_key(end.get(p)) for p in start.keys() | end.keys()}
        if changed := {p: key for p, key in keys.items() if key != content_key(start.get(p))}:
            contents = FileContents(self.home.file_copies)
            kept = {path: contents.get(key) for path, key in changed.items() if key}
            if None in kept.values():
                raise UnfitTask("The files that were accepted are no longer kept.")
            try:
                texts = {
                    p: (kept[p] or b"").decode() if p in kept else None for p in sorted(changed)
                }
            except UnicodeError:
                raise UnfitTask("A file that it wrote is not text.") from None
            hidden = {"compare.py": _COMPARE, "accepted.json": json.dumps(texts)}
            return replace(
                task, check="python -I compare.py", check_files=hidden, editable=(*texts,)
            )
        if not 0 < len(answer := (last.ending.answer or "").strip()) <= _ANSWER_CHARACTERS:
            raise UnfitTask("Its answer is prose, which cannot be checked.")
        return replace(task, answer=answer)


async def _vary(task: Task, info: SessionInfo, models: LearningModels) -> list[Task]:
    """A corrected turn in other words, so that a lesson is not tied to one wording."""
    said = task.feedback and await models.ask("hint", "Reword", info.id, task=redact(task.prompt))
    prompts = dict.fromkeys(each.strip() for each in (said.rewordings if said else []))
    others = [prompt for prompt in prompts if prompt not in ("", task.prompt)][:_VARIATIONS]
    return [
        replace(task, id=f"{task.id}-{number}", prompt=prompt, source=task.id)
        for number, prompt in enumerate(others, 1)
    ]
