"""Write a lesson into the library, as a new skill or as a small edit to the nearest one."""

import itertools

from prime.core.text import clip
from prime.learning import probation
from prime.learning.models import LearningModels
from prime.library.editor import LibraryEditor
from prime_skills import words
from prime_skills.folder import EntryFolder, StoredEntry
from prime_skills.synthesis import Lesson, Placement, place_by_words, synthesise

_NEIGHBOURS = 8
_REFUSALS = 500  # the latest changes, among which those that the user took back are sought


class SkillWriter:
    """Decides where a lesson belongs among the skills that exist, and saves it there."""

    def __init__(self, editor: LibraryEditor, models: LearningModels) -> None:
        self._editor = editor
        self._models = models
        self._library = editor.library
        self._store = editor.library.store

    async def write(self, folder: EntryFolder, lesson: Lesson, why: str) -> str:
        """Save the lesson, and return the place of the skill that now holds it."""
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
            or (stored.entry.origin != "user" and folder.scope in (stored.shelf.scope, "user"))
        }
        placing = await self._place(self._editor.session or "", lesson, near)
        old = near[placing.beside.name] if placing.beside else None
        if old and old.shelf != folder and lesson.wish:  # it now holds everywhere
            self._editor.delete(old, "retire", why)
            old, placing = None, Placement()
        entry = synthesise(
            lesson, placing, lambda name: any(s.file(name) for s in self._library.folders("skill"))
        )
        if not old:
            return self._editor.save(folder, entry, "create", why, about=lesson.hint).place
        if entry != old.entry:
            kept = old.entry.advice in entry.advice and not placing.contradicts
            why += "" if kept else f"\nIt replaces: {clip(old.entry.advice, 600)}"
            self._editor.save(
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

    def was_refused(self, folder: EntryFolder, lesson: Lesson) -> bool:
        """Say whether the lesson was taken back, retired for harm, or waits for approval."""
        for change in self._store.changes.latest(_REFUSALS, kind="skill"):
            gone = change.action in ("create", "update", "replace") and change.status != "applied"
            removed = change.action in ("retire", "delete") and change.status == "applied"
            gone |= removed and change.why != probation.UNUSED
            if gone and change.place.startswith(str(folder.folder)):
                hints = [change.summary]
                if change.status == "applied":  # the whole skill went
                    hints += [each.text for each in self._store.lessons.hints(skill=change.place)]
                if lesson.hint and any(words.likeness(lesson.hint, each) >= 0.8 for each in hints):
                    return True
        return False
