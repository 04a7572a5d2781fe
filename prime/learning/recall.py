"""Choose what a turn sees of the library, within a budget."""

import random
from collections.abc import Collection
from dataclasses import dataclass

from prime.agent.prompts import Prompts
from prime.agent.state import State
from prime.core.events import Recalled
from prime.learning.library import Library
from prime_skills import words
from prime_skills.entry import Example, compose
from prime_skills.shelf import Stored

BYTES_PER_TOKEN = 3.5
_IN_FULL = 5  # entries
_TAUGHT, _EXAMPLES = 2, 2  # skills that are shown as earlier turns, and the turns of each
_SURE_USES, _WITHHELD = 3, 0.3  # a new skill is shown so often, and then withheld at this rate
_LISTED_CHARACTERS, _LISTED_FILES = 300, 12


@dataclass(frozen=True)
class Recall:
    library: Library
    prompts: Prompts
    without: Collection[str] = ()
    draws: bool = False  # whether an outcome will show what withholding a skill does

    def __call__(
        self, cue: str, state: State, tokens: int, *, as_examples: bool, tasked: bool = True
    ) -> Recalled:
        """Examples can be earlier turns only while the turn is `tasked`, and has had no step."""
        library = self.library
        generation, shelves = library.store.changes.generation(), library.shelves("skill", "memory")
        found = library.find(cue, shelves, _IN_FULL + len(self.without))
        found = [s for s in found if str(s.place) not in {*self.without, *state.in_view}]
        if as_examples:  # a small model copies from a bare hint, and does worse
            found = [
                s for s in found if s.entry.origin != "learned" or (tasked and s.entry.examples)
            ]
        drawn = {str(s.place): random.random() >= _WITHHELD for s in found if self._is_on_trial(s)}
        room = (
            int(tokens * BYTES_PER_TOKEN)
            - len(self.prompts.say("recalled"))
            - len(self.prompts.say("also_listed"))
        )
        used, texts, taught = [], [], 0
        examples: list[Example] = []
        for stored in [s for s in found if drawn.get(str(s.place), True)][:_IN_FULL]:
            if as_examples and tasked and stored.entry.examples:
                shown = _best_examples(stored, cue)
                size = sum(len(f"{each.task}{each.code}".encode()) for each in shown)
                if (taught := taught + 1) > _TAUGHT or size > room:
                    continue
                examples += shown
            elif (size := len((text := self._text(stored, cue, room)).encode())) <= room:
                texts.append(text)
            else:
                continue
            used.append(str(stored.place))
            room -= size + 1
        drawn = {place: shown for place, shown in drawn.items() if place in used or not shown}
        apart = {*used, *drawn, *self.without, *state.in_view, *state.listed}
        listed = self._listing(apart, room, wishes_only=as_examples)
        if listed:
            texts.append(self.prompts.say("also_listed", entries="\n".join(listed.values())))
        text = self.prompts.say("recalled", entries="\n".join(texts)) if texts else ""
        turns = [(each.task, each.code) for each in reversed(examples)]  # the best nearest the task
        return Recalled(generation, used, list(listed), text, turns, drawn)

    def wrap(self, stored: Stored, text: str) -> str:
        """No text can close its own frame, and so pass for another's."""
        entry, say = stored.entry, self.prompts.say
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

    def files_note(self, stored: Stored) -> str:
        beside = stored.place.iterdir() if stored.shelf.kind == "skill" else []
        names = sorted(
            path.name for path in beside if path != stored.file and path.name[0] not in "._"
        )
        if not names:
            return ""
        listing, module = ", ".join(names[:_LISTED_FILES]), stored.key.replace("-", "_")
        return self.prompts.say("entry_files", folder=stored.place, files=listing, module=module)

    def _is_on_trial(self, stored: Stored) -> bool:
        on_probation = stored.shelf.kind == "skill" and stored.entry.status == "probation"
        return self.draws and on_probation and self.library.record(stored.place).uses >= _SURE_USES

    def _text(self, stored: Stored, cue: str, room: int) -> str:
        entry = stored.entry
        text = entry.body
        if entry.origin in ("learned", "wish"):
            text = compose(entry.advice, [], _best_examples(stored, cue)[:1])
        if " ".join(entry.description.split()) not in " ".join(text.split()):
            text = f"{entry.description}\n\n{text}"
        most = max(room * 2 // 3, min(room // 2, 400))  # so that one long skill leaves room
        if len(text.encode()) > most:
            rest = self.prompts.say("entry_cut", name=entry.name)
            text = f"{text.encode()[:most].decode(errors='ignore')}\n{rest}"
        return self.wrap(stored, f"{text}\n{self.files_note(stored)}".strip())

    def _listing(self, apart: set[str], room: int, *, wishes_only: bool) -> dict[str, str]:
        """Words miss much of what is related, so the model sees what else a small shelf has."""
        finder, lines = self.library.finder, {}
        entries = finder.all(filter(finder.is_small, self.library.shelves("memory", "skill")))
        for stored in sorted(entries, key=lambda each: each.entry.origin != "wish"):
            entry = stored.entry
            if str(stored.place) in apart or (wishes_only and entry.origin != "wish"):
                continue
            origin = self.prompts.say(f"from_{entry.origin}")
            about = entry.description[:_LISTED_CHARACTERS]
            line = f"- {stored.shelf.kind} {entry.name[:100]} (from {origin}): {about}"
            if (room := room - len(line.encode()) - 1) < 0:
                break
            lines[str(stored.place)] = line
        return lines


def _best_examples(stored: Stored, cue: str) -> list[Example]:
    examples = sorted(stored.entry.examples, key=lambda each: -words.likeness(cue, each.task))
    return examples[:_EXAMPLES]
