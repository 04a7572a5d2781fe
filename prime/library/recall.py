"""Choose what a turn sees of the library, within a budget."""

import random
from collections.abc import Collection
from dataclasses import dataclass, field

from prime.agent.prompts import Prompts
from prime.agent.state import AgentState
from prime.core.events import Recalled
from prime.library.library import Library
from prime_archive.variant import digest_of
from prime_skills import words
from prime_skills.entry import SkillExample, compose
from prime_skills.folder import StoredEntry

BYTES_PER_TOKEN = 3.5
WINDOW_SHARE = 8  # recall takes at most this fraction of the context
_FRAMES = "wishes", "recalled", "also_listed"
_IN_FULL = 5  # entries
_TAUGHT, _EXAMPLES = 2, 2  # skills that are shown as earlier turns, and the turns of each
_SURE_USES, _WITHHELD = 3, 0.3  # a new skill is shown so often, and then withheld at this rate
_LISTED_CHARACTERS, _LISTED_FILES = 300, 12


@dataclass
class _Page:
    room: int  # in bytes
    used: list[str] = field(default_factory=list)

    def takes(self, stored: StoredEntry, text: str) -> bool:
        if fits := (size := len(text.encode()) + 1) <= self.room:
            self.room -= size
            self.used.append(str(stored.place))
        return fits


@dataclass(frozen=True)
class Recall:
    library: Library
    prompts: Prompts
    without: Collection[str] = ()
    draws: bool = False  # whether an outcome will show what withholding a skill does
    absorbed: Collection[str] = ()  # by the adapter, each as `version` gives it
    has_kernel: bool = True  # another agent can run none of Prime's cells, and call no helper

    def __call__(
        self, cue: str, state: AgentState, tokens: int, *, as_examples: bool, tasked: bool = True
    ) -> Recalled:
        """Examples can be earlier turns only while the turn is `tasked`, and has had no step."""
        library, say = self.library, self.prompts.render
        generation = library.store.changes.generation()
        page = _Page(int(tokens * BYTES_PER_TOKEN) - sum(len(say(each)) for each in _FRAMES))
        wishes = self._wishes(page, state.in_view)
        apart = {*self.without, *state.in_view, *page.used}
        found = library.find(cue, library.folders("skill", "memory"), _IN_FULL + len(self.without))
        found = [stored for stored in found if str(stored.place) not in apart]
        found = [stored for stored in found if version(stored) not in self.absorbed]
        if as_examples:  # a small model copies from a bare hint, and does worse
            found = [
                s for s in found if s.entry.origin != "learned" or (tasked and s.entry.examples)
            ]
        drawn = {str(s.place): random.random() >= _WITHHELD for s in found if self._is_on_trial(s)}
        texts: list[str] = []
        taught: list[list[SkillExample]] = []
        for stored in [s for s in found if drawn.get(str(s.place), True)][:_IN_FULL]:
            if as_examples and tasked and (examples := _best_examples(stored, cue)):
                whole = "".join(each.task + each.code for each in examples)
                taught += [examples] * (len(taught) < _TAUGHT and page.takes(stored, whole))
            elif page.takes(stored, text := self._text(stored, cue, page.room)):
                texts.append(text)
        drawn = {place: shown for place, shown in drawn.items() if place in page.used or not shown}
        apart |= {*page.used, *drawn, *state.listed}
        lists = self.has_kernel and not as_examples
        listed = self._listing(apart, page.room) if lists else {}
        parts = {"wishes": wishes, "recalled": texts, "also_listed": list(listed.values())}
        text = "\n".join(
            say(name, entries="\n".join(parts[name])) for name in _FRAMES if parts[name]
        )
        turns = [(each.task, each.code) for examples in taught for each in examples]
        return Recalled(generation, page.used, list(listed), text, turns[::-1], drawn)  # best last

    def _wishes(self, page: _Page, in_view: set[str]) -> list[str]:
        """A wish about style shares no word with most tasks, so they get half the room unasked."""
        lines, half = [], page.room // 2
        for stored in self.library.wishes():
            line = f"- {stored.entry.advice}"
            fits = page.room - len(line.encode()) > half
            if fits and str(stored.place) not in in_view and page.takes(stored, line):
                lines.append(line)
        return lines[::-1]

    def wrap(self, stored: StoredEntry, text: str) -> str:
        """No text can close its own frame, and so pass for another's."""
        entry, say = stored.entry, self.prompts.render
        for kind in ("skill", "memory", "prompt"):
            text = text.replace(f"</{kind}", f"<\\/{kind}").replace(f"<{kind} ", f"<\\{kind} ")
        name = entry.name.replace('"', "'")[:100]
        return say(
            "entry",
            kind=stored.shelf.kind,
            name=name,
            origin=say(f"from_{entry.origin}"),
            text=text,
        )

    def files_note(self, stored: StoredEntry) -> str:
        beside = stored.place.iterdir() if stored.shelf.kind == "skill" else []
        names = sorted(
            path.name for path in beside if path != stored.file and path.name[0] not in "._"
        )
        if not (names and self.has_kernel):
            return ""
        listing, module = ", ".join(names[:_LISTED_FILES]), stored.key.replace("-", "_")
        return self.prompts.render("entry_files", folder=stored.place, files=listing, module=module)

    def _is_on_trial(self, stored: StoredEntry) -> bool:
        on_probation = stored.shelf.kind == "skill" and stored.entry.status == "probation"
        return self.draws and on_probation and self.library.record(stored.place).uses >= _SURE_USES

    def _text(self, stored: StoredEntry, cue: str, room: int) -> str:
        entry = stored.entry
        text = stored.text(self.library.project)
        if entry.origin in ("learned", "wish"):
            text = compose(entry.advice, [], _best_examples(stored, cue)[: self.has_kernel])
        if " ".join(entry.description.split()) not in " ".join(text.split()):
            text = f"{entry.description}\n\n{text}"
        most = max(room * 2 // 3, min(room // 2, 400))  # so that one long skill leaves room
        if len(text.encode()) > most:
            rest = self.prompts.render("entry_cut", name=entry.name) if self.has_kernel else "[...]"
            text = f"{text.encode()[:most].decode(errors='ignore')}\n{rest}"
        return self.wrap(stored, f"{text}\n{self.files_note(stored)}".strip())

    def _listing(self, apart: set[str], room: int) -> dict[str, str]:
        """Words miss much of what is related, so the model sees what else a small shelf has."""
        finder, lines = self.library.finder, {}
        entries = finder.all(filter(finder.is_small, self.library.folders("memory", "skill")))
        for stored in entries:
            entry = stored.entry
            if str(stored.place) in apart or (entry.origin, entry.status) == ("wish", "probation"):
                continue
            if entry.is_manual or (self.absorbed and version(stored) in self.absorbed):
                continue
            origin = self.prompts.render(f"from_{entry.origin}")
            about = entry.about[:_LISTED_CHARACTERS]
            line = f"- {stored.shelf.kind} {entry.name[:100]} (from {origin}): {about}"
            if (room := room - len(line.encode()) - 1) < 0:
                break
            lines[str(stored.place)] = line
        return lines


def version(stored: StoredEntry) -> str:
    """A skill that is edited comes back into the prompt."""
    return f"{stored.entry.name}@{digest_of(stored.entry.body)[:8]}"


def _best_examples(stored: StoredEntry, cue: str) -> list[SkillExample]:
    examples = sorted(stored.entry.examples, key=lambda each: -words.likeness(cue, each.task))
    return examples[:_EXAMPLES]
