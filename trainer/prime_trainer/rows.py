"""Episodes and examples become rows of tokens, with the targets that each objective needs."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from trl.data_utils import apply_chat_template

from prime_trainer.advantages import advantages
from prime_trainer.episodes import (
    ChatContext,
    Json,
    Thread,
    TrainingExample,
    TrainingJob,
    common_start,
)

_REHEARSAL_WEIGHT = 4


@dataclass(eq=False)
class TokenRow:
    """A row is one sequence of tokens, with targets at the places that the agent wrote."""

    tokens: list[int] = field(default_factory=list)
    places: list[int] = field(default_factory=list)  # of the tokens that get gradients
    temperatures: list[float] = field(default_factory=list)  # this and the rest: one for each place
    logprobs: list[float] = field(default_factory=list)
    greedy: list[bool] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    teacher: "TokenRow | None" = None  # the same replies, after a prompt that has the hint
    supervised: bool = False
    is_sampled: bool = False  # by a policy, at `logprobs`
    weight: float = 1  # of each place's loss

    def add(self, observed: list[int], own: list[int], logprobs: list[float] | None = None) -> None:
        """Append tokens that the model saw, and then its own, which get gradients."""
        self.tokens += observed
        self.places += range(len(self.tokens), len(self.tokens) + len(own))
        self.tokens += own
        self.logprobs += logprobs or [0] * len(own)

    def mark(self, temperature: float = 1, greedy: bool = True, advantage: float = 0) -> None:
        """Set these values for the places that have been added since the last call."""
        count = len(self.places) - len(self.advantages)
        self.temperatures += [temperature] * count
        self.greedy += [greedy] * count
        self.advantages += [advantage] * count


@dataclass(frozen=True)
class EpisodeRows:
    """This holds the rows of one episode or example, with its outcome and group."""

    rows: list[TokenRow]
    outcome: float | None = None
    group: str | None = None
    repeats: int = 1


def lessons(job: TrainingJob, tokenizer: Any) -> list[EpisodeRows]:
    """Return the rows of each episode and example from which the job's objectives can learn."""
    found = []
    objectives = job.recipe.objectives
    for episode, values in zip(job.episodes, advantages(job.episodes), strict=True):
        remaining = iter(values if "rewards" in objectives else [0] * len(values))
        rows = [
            _row(thread, remaining, tokenizer, hints="hints" in objectives)
            for thread in episode.threads
        ]
        rows = [row for row in rows if row.teacher or any(row.advantages)]
        found.append(EpisodeRows(rows, episode.outcome, episode.group))
    if "examples" in objectives:
        found += [
            EpisodeRows(_supervised(each, tokenizer), repeats=each.repeats) for each in job.examples
        ]
    return [lesson for lesson in found if lesson.rows]


def rehearsal_rows(example: TrainingExample, tokenizer: Any) -> list[TokenRow]:
    """Return rows whose teacher sees just what they do, so that the policy is held near it."""
    return [
        replace(row, supervised=False, teacher=row, weight=_REHEARSAL_WEIGHT)
        for row in _supervised(example, tokenizer)
    ]


def _row(thread: Thread, values: Iterator[float], tokenizer: Any, *, hints: bool) -> TokenRow:
    row = TokenRow(is_sampled=True)
    steps = [(sample, next(values)) for sample in thread.samples]
    is_hinted = hints and thread.hinted
    while steps and not (steps[-1][1] or is_hinted):  # These would cost time, and teach nothing.
        steps.pop()
    for sample, advantage in steps:
        row.add(sample.observed, sample.sampled, sample.logprobs)
        row.mark(sample.temperature, sample.greedy, advantage)
    if hints and thread.hinted:
        own = thread.samples[0].observed
        prompt = _prompt_like(own, thread.hinted, tokenizer)
        places = [place - len(own) + len(prompt) for place in row.places]
        row.teacher = TokenRow(prompt + row.tokens[len(own) :], places, row.temperatures)
    return row


def _prompt_like(own: list[int], chat: ChatContext, tokenizer: Any) -> list[int]:
    """Tokenise a hinted prompt to end as `own` does, with or without a block for thinking."""
    prompts: list[list[int]] = [
        tokenizer.apply_chat_template(
            _for_template(chat.messages),
            tools=chat.tools or None,
            add_generation_prompt=True,
            return_dict=False,
            enable_thinking=thinks,
        )
        for thinks in (False, True)
    ]
    return max(prompts, key=lambda prompt: common_start(prompt[::-1], own[::-1]))


def _supervised(example: TrainingExample, tokenizer: Any) -> list[TokenRow]:
    """Return rows that have each taught reply after the prompt that it would get.

    Some templates rewrite earlier turns, so an example may need several rows.
    """
    rows = [TokenRow(supervised=True)]
    messages = _for_template(example.chat.messages)
    for at in example.taught:
        parts = {"prompt": messages[:at], "completion": [messages[at]]}
        texts = apply_chat_template(parts, tokenizer, example.chat.tools, enable_thinking=False)
        prompt, reply = (tokenizer.encode(texts[name], add_special_tokens=False) for name in parts)
        if tokenizer.eos_token_id in reply:  # what follows is the template's, and never sampled
            reply = reply[: reply.index(tokenizer.eos_token_id) + 1]
        if prompt[: len(rows[-1].tokens)] != rows[-1].tokens:
            rows.append(TokenRow(supervised=True))
        rows[-1].add(prompt[len(rows[-1].tokens) :], reply)
        rows[-1].mark()
    return [row for row in rows if row.places]


def _for_template(messages: list[Json]) -> list[Json]:
    """Return messages as templates take them: a call's arguments as an object, and no null text."""
    found: list[Json] = [
        message | {"content": message.get("content") or ""} for message in messages
    ]
    for message in (each for each in found if each.get("tool_calls")):
        message["tool_calls"] = [
            call | {"function": function | {"arguments": json.loads(function["arguments"])}}
            for call in message["tool_calls"]
            for function in [call["function"]]
        ]
    return found
