"""`history` in a cell: the whole session, from the log."""

import re
from collections.abc import Iterator

from prime.agent.history import as_text, effective
from prime.core.errors import PrimeError
from prime.core.events import Record, Replied

_AROUND = 200  # characters on each side of a match


def search(records: list[Record], text: str, limit: int) -> list[str]:
    if not (words := [re.compile(re.escape(word), re.I) for word in text.split()]):
        raise PrimeError("history.search needs some words to look for.")
    phrase = re.compile(r"\s+".join(word.pattern for word in words), re.I)
    passages = list(_passages(records))
    # The reply that asks has the words too.
    asking = max(at for at, (_, said) in enumerate(passages) if said.startswith("Agent:"))
    exact: list[str] = []
    loose: list[str] = []
    for step, said in reversed(passages[:asking]):
        if all(word.search(said) for word in words):
            found = phrase.search(said) or words[0].search(said)
            assert found
            start, end = max(found.start() - _AROUND, 0), found.end() + _AROUND
            lead = f"{said.partition(':')[0]}: …" if start else ""
            shown = f"[step {step}] {lead}{said[start:end]}{'…' if end < len(said) else ''}"
            (exact if found.re is phrase else loose).append(shown)
    return (exact + loose)[:limit]


def step(records: list[Record], number: int) -> list[str]:
    return [said for step, said in _passages(records) if step == number]


def _passages(records: list[Record]) -> Iterator[tuple[int, str]]:
    step = 0
    for record in effective(records):
        step += isinstance(record.event, Replied)
        if said := as_text(record.event):
            yield step, said
