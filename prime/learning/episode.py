"""A session's log as episodes: each a turn with its steps, and what followed each step."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from prime.core import events as e
from prime.core.text import clip

_READ_CHARACTERS = 50_000  # of a text, which is cut further only once its secrets are gone
_TASK_CHARACTERS, _STEP_CHARACTERS = 4000, 1500


@dataclass
class EpisodeStep:
    number: int
    reply: str
    code: list[str]  # the cells that ran without an error
    after: str = ""  # its next state
    failed: bool = False
    verdict: int | None = None  # of a check or the user, which no judge overrules
    last: int = 0  # the event that last told something of it
    screens: dict[str, str] = field(default_factory=dict)  # the browser's, before and after


@dataclass(frozen=True)
class FeedbackSignal:
    """Words that may hold a lesson."""

    event: int
    kind: Literal["task", "message", "rating", "check"]
    text: str
    good: bool = False
    is_output: bool = False  # a program printed it, so a file or a cell may have written it


@dataclass
class Episode:
    session: str
    number: int  # of its first event
    task: str
    steps: list[EpisodeStep] = field(default_factory=list)
    signals: list[FeedbackSignal] = field(default_factory=list)
    recalls: list[e.Recalled] = field(default_factory=list)
    checks: list[bool] = field(default_factory=list)
    outcome: float | None = None  # None where nothing has judged it
    ending: e.TurnEnded | None = None
    ended: int = 0  # at which event
    last: int = 0

    @property
    def key(self) -> str:
        return f"{self.session}:{self.number}"

    @property
    def digest(self) -> str:
        """The same for the same task."""
        return _digest(self.task)

    @property
    def used(self) -> list[str]:
        return list(dict.fromkeys(place for recall in self.recalls for place in recall.used))

    @property
    def solution(self) -> str:
        return "\n".join(code.strip() for step in self.steps for code in step.code)


def digest_of_prompt(prompt: str, redact: Callable[[str], str]) -> str:
    """That of the episode which it would begin."""
    return _digest(clip(redact(clip(prompt, _READ_CHARACTERS)), _TASK_CHARACTERS))


def _digest(task: str) -> str:
    return hashlib.sha256(task.encode()).hexdigest()[:24]


def read_episodes(records: Sequence[e.Record], redact: Callable[[str], str]) -> list[Episode]:
    def clean(text: str, most: int = _STEP_CHARACTERS) -> str:
        return clip(redact(clip(text, _READ_CHARACTERS)), most)

    episodes: list[Episode] = []
    cells: dict[str, str] = {}
    for record in records:
        event, number = record.event, record.number
        episode = episodes[-1] if episodes else None
        step = episode.steps[-1] if episode and episode.steps else None
        if isinstance(event, e.UserMessage):
            said = clean(event.text, _TASK_CHARACTERS)
            own = said if event.typed is None else clean(event.typed, _TASK_CHARACTERS)
            if episode and step:
                episode.signals.append(FeedbackSignal(number, "message", own))
                step.after, step.last, episode.last = f"{step.after}\nUser: {said}", number, number
            if not episode or episode.ending:
                episodes.append(Episode(record.session, number, said, last=number))
            if not step:
                episodes[-1].signals.append(FeedbackSignal(number, "task", own))
        if not episode:
            continue
        match event:
            case e.Replied():
                cells = {cell.id: clean(cell.code, _READ_CHARACTERS) for cell in event.cells}
                shown = [event.text, *([] if event.fenced else cells.values())]
                episode.steps.append(
                    EpisodeStep(event.step, clean("\n".join(shown).strip()), [], last=number)
                )
                episode.ending = None
            case e.Recalled():
                episode.recalls.append(event)
            case e.CellFinished() if step:
                step.after, step.last = f"{step.after}\n{clean(event.output)}", number
                step.after += "" if event.answer is None else f"\nAnswer: {clean(event.answer)}"
                step.failed |= event.status in ("error", "timeout", "died")
                step.code += [cells[event.cell]] * (event.status == "ok")
            case e.Nudged(said, observed=True) if step:
                step.after, step.last = f"{step.after}\n{clean(said)}", number
            case e.Shown(picture, "before") if step and not episode.ending:
                step.screens.setdefault("before", picture)
            case e.Shown(picture, "after") if step and not episode.ending:
                step.screens["after"] = picture
            case e.Checked(_, passed, said) | e.Rated(passed, said) if step:
                kind: Literal["rating", "check"] = (
                    "rating" if isinstance(event, e.Rated) else "check"
                )
                _judge(
                    episode,
                    step,
                    FeedbackSignal(number, kind, clean(said), passed, kind == "check"),
                    passed,
                )
            case e.Scored(_, score, said, is_output) if step:
                signal = FeedbackSignal(number, "check", clean(said), score == 1, is_output)
                _judge(episode, step, signal, score)
            case e.TurnEnded():
                episode.ending, episode.ended = event, number
            case _:
                continue
        episode.last = number
    return episodes


def _judge(episode: Episode, step: EpisodeStep, signal: FeedbackSignal, outcome: float) -> None:
    word = "good" if signal.good else "bad"
    step.after += f"\nThe {signal.kind} is {word}: {signal.text}"
    step.verdict, step.last = 1 if signal.good else -1, signal.event
    episode.outcome = float(outcome)
    episode.signals.append(signal)
    episode.checks += [signal.good] * (signal.kind == "check")
