"""All streams go through the model together, over one tree of keys and values.

Each token has a slot, and streams that begin alike share their slots. A pass is one flat row of
the tokens that any stream needs next, with a mask that shows each only its own past.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from prime.engine.graphs import CudaGraphs, bucket
from prime.engine.passes import ForwardPass, LayerSurvey, TokenRun
from prime.engine.recurrent_states import RecurrentStates
from prime.engine.stream import TokenStream
from prime_trainer.layers import recurrent_layers

_SESSIONS = 64  # whose tokens are kept between their requests, as far as there is room
_FIRST_SLOTS = 4096
_MASK_CELLS = 2**25  # tokens times slots: beside long contexts, a prompt goes in smaller pieces
_LEAST_READ = 512  # slots, in a captured pass


@dataclass
class _Plan:
    streams: list[TokenStream] = field(default_factory=list)
    work: list[tuple[int, int, int]] = field(default_factory=list)  # a token, its slot and stream
    ready: dict[TokenStream, int] = field(default_factory=dict)  # with the place of its last token
    runs: list[TokenRun] = field(default_factory=list)
    singles: list[tuple[int, int, int]] = field(default_factory=list)


class CachePool:
    def __init__(
        self, model: Any, tokens_a_pass: int, room: int, graphs: CudaGraphs | None
    ) -> None:
        """The model is rewired. `room` is the bytes that sessions may take while they wait."""
        self._model, self._most, self._graphs = model, tokens_a_pass, graphs
        self._survey, self._recurrent = LayerSurvey(), recurrent_layers(model)
        with torch.compiler.set_stance("force_eager"):
            token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
            model(token, use_cache=False, layout=self._survey)
        self._room = room // 2 if self._recurrent else room
        slot = sum(2 * shape.numel() for shape in self._survey.shapes.values())
        self._most_kept = self._room // max(slot * model.dtype.itemsize, 1)
        self.clear()

    def clear(self) -> None:
        self._stores = {layer: self._store(layer, 0) for layer in self._survey.shapes}
        self._states = RecurrentStates(self._recurrent, self._room) if self._recurrent else None
        self._positions = np.zeros(0, np.int64)  # by slot
        self._free: list[int] = []
        self._tree: dict[tuple[int | str, int], int] = {}  # the slot before, or adapter; the token
        self._running: set[TokenStream] = set()
        self._kept: dict[str, Any] = {}  # the slots of each session's last request

    def advance(self, streams: list[TokenStream]) -> tuple[list[TokenStream], torch.Tensor | None]:
        moved, plan = len(self._free) < self._most and self._make_room(), _Plan()
        held = sum(len(each.slots) for each in streams) + self._most
        most = min(self._most, max(_MASK_CELLS // held, 2 * len(streams)))
        # Those that only need one token go first, so that a long prompt holds up no reply.
        for stream in sorted(streams, key=lambda each: len(each.ids) - len(each.slots) > 1):
            if len(plan.work) < most:
                self._plan(stream, plan, most)
        moved |= bool(self._states and self._states.settle())
        if moved and self._graphs:
            self._graphs.clear()
        logits = self._run(plan)
        return list(plan.ready), logits[: len(plan.ready)] if plan.ready else None

    def release(self, stream: TokenStream) -> None:
        if stream in self._running:
            self._running.remove(stream)
            self._kept.pop(stream.session, None)
            self._kept[stream.session] = stream.slots
            if self._states:
                self._states.release(stream)
        if len(self._kept) > _SESSIONS:
            del self._kept[next(iter(self._kept))]

    def _plan(self, stream: TokenStream, plan: _Plan, most: int) -> None:
        slots, ids, tree, place = stream.slots, stream.ids, self._tree, len(plan.work)
        done, last = len(slots), slots[-1] if slots else stream.adapter
        for token in ids[done:-1]:  # no logits are kept, so the last token is always run
            if (last := tree.get((last, token), -1)) < 0:
                break
            slots.append(last)
        found = len(slots)
        if self._states:
            self._states.rewind(stream, done)
        stream.cached += (start := len(slots)) - done
        for at in range(start, min(len(ids), start + most - place)):
            if (branch := (slots[-1] if at else stream.adapter, ids[at])) not in tree:
                tree[branch] = self._free.pop()
            slots.append(slot := tree[branch])
            self._positions[slot] = at
            plan.work.append((ids[at], slot, len(plan.streams)))
        plan.streams.append(stream)
        self._running.add(stream)
        if len(slots) == len(ids):
            plan.ready[stream] = len(plan.work) - 1
        if self._states:
            *runs, end = self._states.runs(stream, done, found, start, place)
            # Single tokens go together and last, as no other stream reads the state they leave.
            plan.runs += runs if (single := end.end - end.start == 1) else [*runs, end]
            plan.singles += [(end.start, end.source, end.target)] * single

    def _run(self, plan: _Plan) -> torch.Tensor:
        work, singles, wanted = plan.work, plan.singles, [*plan.ready.values()] or [0]
        graphs = self._graphs if len(work) == len(plan.ready) else None
        if graphs:  # padded with copies of the last token, which write what it writes
            more = bucket(len(work)) - len(work)
            work, wanted = work + work[-1:] * more, wanted + wanted[-1:] * more
            singles = singles + [
                (len(plan.work) + n, *x[1:]) for x in singles[-1:] for n in range(more)
            ]
        tokens, written, owners = np.array(work).T.copy()
        holds = np.zeros((len(plan.streams), len(self._positions)), bool)
        for row, stream in zip(holds, plan.streams, strict=True):
            row[np.array(stream.slots)] = True
        read, positions = np.flatnonzero(holds.any(0)), self._positions[written]
        sees = holds[:, read][owners] & (self._positions[read] <= positions[:, None])
        if graphs:
            more = bucket(max(len(read), _LEAST_READ)) - len(read)
            read, sees = np.pad(read, (0, more), "edge"), np.pad(sees, ((0, 0), (0, more)))
        arrays = tokens, positions, written, read, sees, np.array(wanted), np.array(singles, int)
        inputs = [torch.from_numpy(each) for each in arrays]
        forward = functools.partial(self._forward, plan.runs, bool(graphs))
        if graphs:
            return graphs.run(forward, inputs)
        return forward(*(each.to(self._model.device) for each in inputs))

    def _forward(
        self,
        runs: list[TokenRun],
        is_captured: bool,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        written: torch.Tensor,
        read: torch.Tensor,
        sees: torch.Tensor,  # [tokens, seen]
        wanted: torch.Tensor,
        singles: torch.Tensor,
    ) -> torch.Tensor:
        dtype = torch.float32 if is_captured else self._model.dtype
        mask = torch.full_like(sees, -torch.inf, dtype=dtype).masked_fill_(sees, 0)
        mask, states = mask.repeat(self._survey.queries, 1), self._states
        layout = ForwardPass(
            self._stores,
            written,
            read,
            mask,
            is_captured,
            states.stores if states else {},
            runs,
            singles,
        )
        named = {"position_ids": positions[None], "logits_to_keep": wanted, "layout": layout}
        return self._model(tokens[None], use_cache=False, **named).logits[0]

    def _make_room(self) -> bool:
        """Free what no stream and no recent session has. Returns whether it also had to grow."""
        live = np.zeros(size := len(self._positions), bool)
        for slots in reversed(self._kept.values()):
            if live.sum() < self._most_kept:
                live[np.array(slots)] = True
        self._kept = {key: slots for key, slots in self._kept.items() if live[slots].all()}
        for stream in self._running:
            live[np.array(stream.slots, np.int64)] = True
        self._tree = {branch: slot for branch, slot in self._tree.items() if live[slot]}
        if self._states:
            self._states.keep_only(live)
        wanted = max(int(live.sum() * 1.25) + 2 * self._most, _FIRST_SLOTS, size)
        self._free = [*np.flatnonzero(~live).tolist(), *range(size, wanted)][::-1]
        if wanted > size:
            self._positions = np.resize(self._positions, wanted)
            for layer, store in self._stores.items():  # one by one, so that memory never doubles
                self._stores[layer] = torch.cat([store, self._store(layer, wanted - size)], dim=2)
        return wanted > size

    def _store(self, layer: int, slots: int) -> torch.Tensor:
        heads, size = self._survey.shapes[layer]
        like = {"device": self._model.device, "dtype": self._model.dtype}
        return torch.zeros(2, heads, slots, size, **like)
