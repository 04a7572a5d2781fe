"""Score steps by what followed them, and find the hints in an episode."""

import difflib
import re
from dataclasses import dataclass
from typing import Literal

from prime.core.text import clip
from prime.learning import heuristics
from prime.learning.episode import Episode, EpisodeStep, FeedbackSignal
from prime.learning.models import LearningModels
from prime.library.redaction import redact
from prime_skills.words import likeness, terms

_BATCH = 12  # steps in one request
_CONTEXT = 2  # steps before those, as an answer alone seldom shows what was done
_HINT_CHARACTERS = 600
_COPIED_RUN, _COPIED_WORDS = 5, 16  # words in a row that make a quotation; the most to quote
_EFFORT = 2  # mistakes before a success, from which it is worth a lesson


@dataclass(frozen=True)
class Finding:
    source: Literal["user", "check", "effort"]
    text: str
    event: int = 0  # where the user said it
    lasting: bool = True
    is_output: bool = False  # it is a check's own words: good for a retry, and never a lesson


async def vote(models: LearningModels, episode: Episode, after: int) -> dict[int, int]:
    """On the steps that events since `after` tell of. One that nobody can judge gets no vote."""
    steps = [step for step in episode.steps if step.last > after]
    votes = {step.number: step.verdict or -1 for step in steps if step.verdict or step.failed}
    for start in range(0, len(steps), _BATCH):
        batch = steps[start : start + _BATCH]
        if open_ := {step.number for step in batch if step.after} - votes.keys():
            earlier = [step for step in episode.steps if step.number < batch[0].number]
            inputs = {"task": episode.task, "steps": _transcript(earlier[-_CONTEXT:] + batch)}
            judged = await models.ask("judge", "Judge", episode.session, _screens(batch), **inputs)
            votes |= {n: each for n, each in (judged.votes if judged else {}).items() if n in open_}
    return votes


async def findings(
    models: LearningModels, episode: Episode, after: int, votes: dict[int, int]
) -> list[Finding]:
    signals = [signal for signal in episode.signals if signal.event > after]
    wishes = [await _wish(models, episode, each) for each in signals if each.kind != "check"]
    found = [wish for wish in wishes if len(terms(wish.text)) > 1]  # more than "wrong"
    failures = [each for each in signals if each.kind == "check" and not each.good]
    if failures and all(heuristics.is_outage(each.text) for each in failures):
        return found
    succeeded = episode.ended > after and episode.ending and episode.ending.status == "done"
    mistakes = [step for step in episode.steps if votes.get(step.number) == -1]
    if failures or (succeeded and len(mistakes) >= _EFFORT and episode.outcome != 0):
        telling = {step.number: step for step in (*mistakes[-6:], *episode.steps[-6:])}
        steps = [telling[number] for number in sorted(telling)]
        inputs = {"task": episode.task, "steps": _transcript(steps)}
        written = await models.ask("hint", "Hint", episode.session, _screens(steps), **inputs)
        hint = (
            _unless_none(written.hint) if written else failures[0].text.strip() if failures else ""
        )
        if hint or (failures and not written):
            is_output = any(each.is_output and _is_copied(hint, each.text) for each in failures)
            hint = clip(redact(hint), _HINT_CHARACTERS)
            found.append(Finding("check" if failures else "effort", hint, is_output=is_output))
    return found


async def _wish(models: LearningModels, episode: Episode, signal: FeedbackSignal) -> Finding:
    """The user's own words. The model that picks them sees no output of any tool."""
    rating = signal.kind == "rating"
    words = signal.text if rating else heuristics.own_words(signal.text)
    standing, complaint = heuristics.standing_wish(words), rating and not signal.good
    inputs = {"task": episode.task, "message": words}
    worth_asking = words and (episode.steps or standing)
    picked = worth_asking and await models.ask("judge", "Wish", episode.session, **inputs)
    if not picked:
        doubtful = words * (signal.kind == "message" and heuristics.objects(words))
        sure = words if complaint else standing
        return Finding("user", sure or doubtful, signal.event, bool(sure))
    if quote := _unless_none(picked.quote).strip('"'):
        if quote not in words:  # it was reworded
            quote = max(heuristics.sentences(words), key=lambda sentence: likeness(sentence, quote))
        return Finding("user", words if complaint else quote, signal.event)
    return Finding("user", words * complaint, signal.event, lasting=False)


def _is_copied(hint: str, output: str) -> bool:
    """Say whether most of a hint stands word for word in an output, however it is introduced."""
    ours, theirs = (re.findall(r"\w+", text.lower()) for text in (hint, output))
    runs = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    copied = sum(run.size for run in runs if run.size >= min(_COPIED_RUN, len(ours)))
    return copied * 2 > len(ours) or copied >= _COPIED_WORDS


def _unless_none(text: str) -> str:
    return "" if text.strip(' ."').upper() == "NONE" else text.strip()


def _screens(steps: list[EpisodeStep]) -> dict[str, str]:
    """By their captions. One that is as the step before left it is not sent again."""
    found: dict[str, str] = {}
    for step in steps:
        for when, picture in step.screens.items():
            if when == "after" or picture != next(reversed(found.values()), None):
                found[f"The screen {when} step {step.number}:"] = picture
    return found


def _transcript(steps: list[EpisodeStep]) -> str:
    return "\n\n".join(
        f"Step {step.number}:\n{step.reply}\nWhat followed:{clip(step.after, 3000)}"
        for step in steps
    )
