"""Answer a cell's `history` calls from the log, which has the whole session."""

import re
from collections.abc import Iterator

from prime.agent.history import as_text, effective
from prime.core.errors import PrimeError
from prime.core.events import Record, Replied

_CONTEXT_CHARACTERS = 200  # on each side of a match


def search(records: list[Record], text: str, limit: int) -> list[str]:
    """Return excerpts that have all the words: exact phrases first, and the newest first."""
    if not (words := [re.compile(re.escape(word), re.I) for word in text.split()]):
        raise PrimeError("history.search needs some words to look for.")
    phrase = re.compile(r"\s+".join(word.pattern for word in words), re.I)
    passages = list(_passages(records))
    # The reply that runs this search has the words too, so it is left out.
    asking = max(at for at, (_, passage) in enumerate(passages) if passage.startswith("Agent:"))
    exact: list[str] = []
    loose: list[str] = []
    for step, passage in reversed(passages[:asking]):
        if all(word.search(passage) for word in words):
            found = phrase.search(passage) or words[0].search(passage)
            assert found
            start = max(found.start() - _CONTEXT_CHARACTERS, 0)
            end = found.end() + _CONTEXT_CHARACTERS
            speaker = f"{passage.partition(':')[0]}: …" if start else ""
            shown = (
                f"[step {step}] {speaker}{passage[start:end]}{'…' if end < len(passage) else ''}"
            )
            if found.re is phrase:
                exact.append(shown)
            else:
                loose.append(shown)
    return (exact + loose)[:limit]


def step(records: list[Record], number: int) -> list[str]:
    """Return the texts of one step: its reply, and all that came before the next reply."""
    return [passage for step, passage in _passages(records) if step == number]


def _passages(records: list[Record]) -> Iterator[tuple[int, str]]:
    step = 0
    for record in effective(records):
        if isinstance(record.event, Replied):
            step += 1
        if passage := as_text(record.event):
            yield step, passage
