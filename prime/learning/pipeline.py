"""From a session's new events to rewards, hints, verified examples and skills."""

import hashlib
import itertools
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from prime.agent.history import kept_spans
from prime.core.text import clip
from prime.learning import heuristics, judge, probation
from prime.learning.episode import Episode, read_episodes
from prime.learning.models import LearningModels
from prime.library.editor import LibraryEditor
from prime.library.library import Library
from prime.sessions.trial import SMALL_RETRIES, Trial, long_shots
from prime.store.lessons import Hint
from prime.store.store import PROXY
from prime_skills import words
from prime_skills.entry import SkillExample
from prime_skills.folder import EntryFolder, StoredEntry
from prime_skills.synthesis import Lesson, Placement, place_by_words, synthesise

_NEIGHBOURS = 8
_EXAMPLE_CHARACTERS = 2000
_PAIRS = 8  # of replays for one skill. If they decide nothing, it does little either way
_TURNS_BACK = 10  # endings, of which a turn that was resumed has several
_REFUSALS = 500  # the latest changes, among which those that the user took back are sought
_SOURCES = {"user": "You said", "check": "A check failed", "effort": "It took several tries"}


Replay = Callable[[Episode, Trial], Awaitable[tuple[str, float] | None]]
"""Do the task afresh in a scratch copy. Returns the session and its score, if it can."""


class Learner:
    def __init__(self, library: Library, models: LearningModels) -> None:
        self._library, self._models = library, models
        self._store, self._lessons = library.store, library.store.lessons

    async def study(self, session: str, replay: Replay) -> None:
        """Safe to cut off and run again: each hint is kept once, and each use counted once."""
        lessons, after = self._lessons, self._lessons.studied(session)
        last = next((record.number for record in self._store.read(session, limit=-1)), 0)
        after = max(after, self._store.find(session).fork_point or 0)
        is_proxied = self._store.find(session).purpose == PROXY
        editor = LibraryEditor(self._library, "learning", session, hears_user=not is_proxied)
        for episode in self._episodes(session, after, last):
            if episode.last <= after:
                continue
            if not self._library.project:  # a suite's prompts are not the user's wishes
                episode.signals = [each for each in episode.signals if each.kind == "check"]
            votes = lessons.votes(session, episode.number)
            votes |= await judge.vote(self._models, episode, after)
            generation = next((recall.generation for recall in episode.recalls), None)
            lessons.reward(session, episode.number, generation, episode.outcome, votes)
            if episode.ended > after:
                probation.note_uses(self._library, episode)
                await self._pair(episode, replay)
                probation.review(editor, episode)
            for finding in await judge.findings(self._models, episode, after, votes):
                await self._learn(editor, episode, finding, replay)
        lessons.mark(session, last)

    def _episodes(self, session: str, after: int = 0, until: int = 2**31 - 1) -> list[Episode]:
        """From a little before `after`, as a new message judges the turn that came before it."""
        read = self._store.read
        endings = read(session, "turn_ended", until=after, limit=-_TURNS_BACK)
        start = endings[0].number if len(endings) == _TURNS_BACK else 0
        spans = kept_spans(read(session, "rewound"), until)
        records = [
            r for since, to in spans for r in read(session, after=max(since, start), until=to)
        ]
        # What was said before a session was shared is not for its new audience's library.
        for share in self._store.audit.latest(1, subject=session, action="share"):
            records = [record for record in records if record.time > share.time]
        return read_episodes(records, self._library.redact)

    async def _pair(self, episode: Episode, replay: Replay) -> None:
        """Replay the task without each skill on probation that it began with."""
        if not (episode.recalls and episode.checks) or episode.recalls[0].drawn:
            return
        for stored in probation.on_trial(self._library, episode, episode.recalls[0].used)[:2]:
            place = str(stored.place)
            if self._library.record(place).tried_without >= _PAIRS or not self._models.can_spend():
                continue
            if tried := await replay(episode, Trial(without=[place])):
                self._lessons.note_use(place, episode.key, True, episode.checks[0])
                self._lessons.note_use(place, episode.key, False, tried[1] == 1)

    async def _learn(
        self, editor: LibraryEditor, episode: Episode, finding: judge.Finding, replay: Replay
    ) -> None:
        wish = finding.source == "user"
        scope = heuristics.scope_of(finding.text) if wish else "project"
        shelf = self._library.own_folder("skill", scope)
        # A wish that comes again may undo one that came between.
        about = [
            shelf.folder,
            (episode.session, finding.event) if wish else episode.digest,
            finding.text,
        ]
        key = hashlib.sha256(repr(about).encode()).hexdigest()[:24]
        if self._lessons.hints(id=key):
            return
        hint = Hint(
            key, episode.session, episode.number, finding.source, finding.text, episode.digest
        )
        example = None
        if finding.source == "check" and episode.ending and episode.outcome != 1:
            hint, example = await self._retry(episode, hint, replay)
        hint = replace(hint, text="") if finding.is_output else hint
        lesson = Lesson(hint.text, episode.task, wish, example, finding.lasting)
        if (lesson.hint or example) and (wish or not self._was_refused(shelf, lesson)):
            why = f"{_SOURCES[finding.source]}, on the task: {clip(episode.task, 300)}"
            why += f"\nWith the hint, a retry passed in session {hint.retry}." * bool(hint.retry)
            hint = replace(hint, skill=await self._write(editor, shelf, lesson, why))
        self._lessons.keep(hint)

    async def _retry(
        self, episode: Episode, hint: Hint, replay: Replay
    ) -> tuple[Hint, SkillExample | None]:
        tries = self._library.settings.hinted_retries
        small = self._models.can_spend() and (await self._models.model()).profile.small
        tries = (SMALL_RETRIES if small else 1) if tries is None else tries
        shots = long_shots(episode.task, episode.solution, hint.text)
        trials = shots if small else itertools.repeat(Trial(hint=hint.text))
        for trial in itertools.islice(trials, tries):
            if not (self._models.can_spend() and (tried := await replay(episode, trial))):
                break
            hint = replace(hint, tries=hint.tries + 1)
            if tried[1] == 1:
                code = self._episodes(tried[0])[-1].solution
                fits = code and len(code + episode.task) <= _EXAMPLE_CHARACTERS
                return replace(hint, retry=tried[0]), SkillExample(
                    episode.task, code
                ) if fits else None
        return hint, None

    async def _write(
        self, editor: LibraryEditor, shelf: EntryFolder, lesson: Lesson, why: str
    ) -> str:
        """Returns the place of the skill that now holds the lesson."""
        folders = [each for each in self._library.folders("skill") if each.own]
        found = (
            self._library.find(cue, folders, _NEIGHBOURS) for cue in (lesson.hint, lesson.task)
        )
        wishes = self._library.wishes() if lesson.wish else []
        near = {stored.entry.name: stored for stored in itertools.chain(*found, wishes)}
        # A wish for one project is an exception to one for all, and no wish rewrites a whole skill.
        near = {
            name: stored
            for name, stored in near.items()
            if not lesson.wish
            or (stored.entry.origin != "user" and shelf.scope in (stored.shelf.scope, "user"))
        }
        placing = await self._place(editor.session or "", lesson, near)
        old = near[placing.beside.name] if placing.beside else None
        if old and old.shelf != shelf and lesson.wish:  # it now holds everywhere
            editor.delete(old, "retire", why)
            old, placing = None, Placement()
        entry = synthesise(
            lesson, placing, lambda name: any(s.file(name) for s in self._library.folders("skill"))
        )
        if not old:
            return editor.save(shelf, entry, "create", why, about=lesson.hint).place
        if entry != old.entry:
            kept = old.entry.advice in entry.advice and not placing.contradicts
            why += "" if kept else f"\nIt replaces: {clip(old.entry.advice, 600)}"
            editor.save(
                old.shelf, entry, "update" if kept else "replace", why, old, about=lesson.hint
            )
        return str(old.place)

    async def _place(self, session: str, lesson: Lesson, near: dict[str, StoredEntry]) -> Placement:
        guess = place_by_words(lesson, [stored.entry for stored in near.values()])
        if not lesson.hint or (
            guess.beside and lesson.hint in guess.beside.advice and not guess.contradicts
        ):
            return guess
        skills = "\n".join(
            f"{name}: {clip(self._library.redact(s.entry.advice), 600)}" for name, s in near.items()
        )
        inputs = {
            "task": clip(lesson.task, 1000),
            "lesson": lesson.hint,
            "skills": skills or "none",
        }
        if not (said := await self._models.ask("skill", "Skill", session, **inputs)):
            return guess
        apart = said.relation == "new" or (lesson.wish and said.relation == "extends")
        stored = None if apart else near.get(said.name.strip(' "`'))
        addition = lesson.hint if said.relation == "extends" else ""
        description = " ".join(said.description.split())[:300]
        return Placement(
            stored.entry if stored else None,
            said.relation == "contradicts",
            said.name,
            description,
            addition,
        )

    def _was_refused(self, shelf: EntryFolder, lesson: Lesson) -> bool:
        """What was taken back, retired for harm, or waits for approval is not learned again."""
        for change in self._store.changes.latest(_REFUSALS, kind="skill"):
            gone = change.action in ("create", "update", "replace") and change.status != "applied"
            removed = change.action in ("retire", "delete") and change.status == "applied"
            gone |= removed and change.why != probation.UNUSED
            if gone and change.place.startswith(str(shelf.folder)):
                hints = [change.summary]
                if change.status == "applied":  # the whole skill went
                    hints += [each.text for each in self._lessons.hints(skill=change.place)]
                if lesson.hint and any(words.likeness(lesson.hint, each) >= 0.8 for each in hints):
                    return True
        return False
