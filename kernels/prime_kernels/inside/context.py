"""These helpers work past the context window: model calls, compaction, history and the budget."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from prime_kernels.inside import host


def ask(prompt: str, model: str | None = None) -> str:
    """Put one prompt to the model, which sees nothing else, and return its text.

    A prompt must fit the model's window: see `budget.prompt_characters`.
    """
    [answer] = host.wait_for("ask", [host.text(prompt)], model)
    if "error" in answer:
        raise host.HelperError(answer["error"])
    return str(answer["text"])


def ask_many(prompts: Iterable[str], model: str | None = None) -> list[str]:
    """`ask` each prompt, several at a time, and return the texts in order.

    If some fail, this raises, and `ask_many.partial` has the rest, with None for each failure.
    The same call made again, also after an interruption, asks only those that have no answer yet.
    """
    if isinstance(prompts, str):
        raise host.HelperError("ask_many takes a list of prompts. For one, use ask.")
    answers = host.wait_for("ask", [host.text(prompt) for prompt in prompts], model)
    texts = [answer.get("text") for answer in answers]
    if failed := [index for index, answer in enumerate(answers) if "error" in answer]:
        vars(ask_many)["partial"] = texts
        raise host.HelperError(
            f"{len(failed)} of {len(texts)} prompts failed; `ask_many.partial` has the other "
            "answers, and the same call again asks only the rest. "
            f"Prompt {failed[0]}: {answers[failed[0]]['error']}"
        )
    return texts


def compact(focus: str = "") -> None:
    """Have your context summarised after this cell. `focus` says what the summary must keep."""
    host.call("compact", host.text(focus))


class Passages(list):  # type: ignore[type-arg]
    """Strings that are shown as they read."""

    def __repr__(self) -> str:
        return "\n\n".join(self) or "[nothing found]"


class History:
    """All that was said in this session, also what has left your context."""

    def search(self, query: str, limit: int = 10) -> Passages:
        """Passages with all the words of `query`, in any case: newest first, with steps."""
        return Passages(host.call("search", host.text(query), limit))

    def sessions(self, query: str, limit: int = 5) -> Passages:
        """What was asked and answered in this project's earlier sessions on that subject."""
        return Passages(host.wait_for("sessions", host.text(query), limit))

    def step(self, number: int) -> Passages:
        """The whole of a step: its reply, cell and output."""
        return Passages(host.call("step", number))


class Budget:
    """What is left for you and all subagents: .steps, .tokens, .cost (USD) and .seconds.

    None means no limit. .prompt_characters is about how much one `ask` can take.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in (left := host.call("budget")):
            raise AttributeError(f"budget has no {name!r}; see help(budget)")
        return left[name]

    def __repr__(self) -> str:
        return f"budget({', '.join(f'{k}={v}' for k, v in host.call('budget').items())})"
