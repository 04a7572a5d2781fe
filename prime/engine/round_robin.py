"""Models that the pool cannot serve run here, whatever their architecture."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache

from prime.engine.stream import TokenStream

_SESSIONS = 4  # whose caches are kept


@dataclass
class _Prefix:
    """A prefix is a cache, with the tokens that it holds."""

    cache: Any
    adapter: str
    ids: list[int] = field(default_factory=list)


class RoundRobinRunner:
    """This runner gives each stream a cache of its own, and runs the streams in turn."""

    def __init__(self, model: Any, pass_tokens: int) -> None:
        self._model = model
        self._pass_tokens = pass_tokens
        self.clear()

    def clear(self) -> None:
        self._running: dict[TokenStream, _Prefix] = {}
        self._kept: dict[str, _Prefix] = {}

    def advance(self, streams: list[TokenStream]) -> tuple[list[TokenStream], torch.Tensor | None]:
        ready = []
        logits = []
        for stream in streams:
            if stream not in self._running:
                self._running[stream] = self._resume(stream)
                stream.cached = len(self._running[stream].ids)
            prefix = self._running[stream]
            ids = stream.ids[len(prefix.ids) : len(prefix.ids) + self._pass_tokens]
            batch = torch.tensor([ids], device=self._model.device)
            output = self._model(batch, past_key_values=prefix.cache, logits_to_keep=1)
            prefix.ids += ids
            if len(prefix.ids) == len(stream.ids):
                ready.append(stream)
                logits.append(output.logits[0, -1])
        return ready, torch.stack(logits) if ready else None

    def release(self, stream: TokenStream) -> None:
        if prefix := self._running.pop(stream, None):
            self._kept[stream.session] = prefix
        if len(self._kept) > _SESSIONS:
            del self._kept[next(iter(self._kept))]

    def _resume(self, stream: TokenStream) -> _Prefix:
        """Return a kept cache whose tokens begin the stream, or else an empty one.

        Recurrent and sliding layers forget their earlier states, so only a whole cache fits.
        """
        own = self._kept.pop(stream.session, None)
        for prefix in filter(None, [own, *self._kept.values()]):
            begins = stream.ids[:-1][: len(prefix.ids)] == prefix.ids  # the last gives the logits
            if begins and prefix.adapter == stream.adapter:
                return prefix if prefix is own else copy.deepcopy(prefix)
        return _Prefix(DynamicCache(config=self._model.config), stream.adapter)
