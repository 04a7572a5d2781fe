"""Recurrent layers keep no past, so a stream can only go on from a token whose state was kept."""

from itertools import pairwise

import numpy as np
import torch

from prime.engine.passes import TokenRun
from prime.engine.stream import TokenStream
from prime_trainer.recurrent import Recurrent, RecurrentState

_BLANK = 0  # the row before any token
_MORE_ROWS = 8
_REWRITTEN = 16  # templates change up to so many tokens at a prompt's end, once it has its reply
_WORTH_A_STATE = 256  # tokens that two prompts must share for their fork to get a state


class RecurrentStates:
    """This store has a row of recurrent state for each running stream and each kept prefix."""

    def __init__(self, layers: list[Recurrent], idle_bytes: int) -> None:
        self.stores = {layer: layer.blank(1) for layer in layers}
        row_bytes = sum(each.nbytes for state in self.stores.values() for each in state)
        self._most_kept = max(idle_bytes // row_bytes, _MORE_ROWS)
        self._rows = 1
        self._free: list[int] = []
        self._stream_rows: dict[TokenStream, int] = {}  # the row of each running stream
        self._kept: dict[int, int] = {}  # by the slot that it comes after. The latest used is last

    def rewind(self, stream: TokenStream, done: int) -> None:
        """Drop the slots that a stream has just found in the pool past the last kept state."""
        while len(stream.slots) > done and stream.slots[-1] not in self._kept:
            stream.slots.pop()

    def runs(
        self, stream: TokenStream, done: int, found: int, start: int, place: int
    ) -> list[TokenRun]:
        """Split a stream's slots from `start` on, which begin at `place` in the pass, into runs.

        The runs leave states for the session's next step, for other rollouts of this prompt, and
        where it parts from an earlier prompt, after `found` tokens.
        """
        slots = stream.slots
        rows = [self._stream_rows.get(stream, _BLANK)]
        if start > done:
            rows[0] = self._kept.pop(slots[start - 1])
            self._kept[slots[start - 1]] = rows[0]  # It is now the latest used.
        wanted = {stream.prompt - _REWRITTEN, stream.prompt - 1}
        if found - start >= _WORTH_A_STATE:
            wanted.add(found)
        cuts = sorted(
            n for n in wanted if start < n < len(slots) and slots[n - 1] not in self._kept
        )
        rows += [self._kept.setdefault(slots[cut - 1], self._take_row()) for cut in cuts]
        if stream not in self._stream_rows:
            self._stream_rows[stream] = self._take_row()
        spans = pairwise(place + each - start for each in (start, *cuts, len(slots)))
        steps = pairwise([*rows, self._stream_rows[stream]])
        return [TokenRun(*span, *step) for span, step in zip(spans, steps, strict=True)]

    def resize(self) -> bool:
        """Evict old states and grow the stores for a planned pass. Return whether they moved."""
        for slot in list(self._kept)[: -self._most_kept]:
            self._drop(slot)
        allocated = len(next(iter(self.stores.values())).tail)
        more = self._rows - allocated
        if more > 0:
            for layer, state in self.stores.items():
                pairs = zip(state, layer.blank(more), strict=True)
                self.stores[layer] = RecurrentState(*map(torch.cat, pairs))
        return more > 0

    def release(self, stream: TokenStream) -> None:
        self._free.append(self._stream_rows.pop(stream))
        if len(stream.slots) >= stream.prompt > 1:  # rollouts of one prompt run at the same time
            self._drop(stream.slots[stream.prompt - 2])

    def keep_only(self, live: np.ndarray) -> None:
        """Drop the states that follow slots which are not marked in `live`."""
        for slot in [each for each in self._kept if not live[each]]:
            self._drop(slot)

    def _drop(self, slot: int) -> None:
        if slot in self._kept:
            self._free.append(self._kept.pop(slot))

    def _take_row(self) -> int:
        if not self._free:
            self._free += range(self._rows, self._rows + _MORE_ROWS)
            self._rows += _MORE_ROWS
        return self._free.pop()
