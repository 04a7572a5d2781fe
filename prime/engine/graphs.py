"""CUDA graphs. A pass of a token for each stream is a thousand small kernels, launched as one."""

import warnings
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from prime.engine.projections import LoadedAdapters

_KEPT = 64
Forward = Callable[..., torch.Tensor]


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]
    output: torch.Tensor
    adapter: object  # whose tensors it reads, so they must live


def bucket(size: int) -> int:
    """Rounded up to 1, 2, 3, 4, 6, 8, 12 and so on, so that few shapes are captured."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


class CudaGraphs:
    def __init__(self, adapters: LoadedAdapters, device: torch.device) -> None:
        self._adapters, self._device = adapters, device
        self._stream, self._is_possible = torch.cuda.Stream(), True
        self._seen: set[Hashable] = set()
        self.clear()

    def clear(self) -> None:
        """A tensor that they read has moved."""
        self._captured: dict[Hashable, _Captured] = {}
        self._memory = torch.cuda.graph_pool_handle()

    def run(self, forward: Forward, inputs: list[torch.Tensor]) -> torch.Tensor:
        """What it returns is overwritten by the next call."""
        key = id(self._adapters.pairs), *(each.shape for each in inputs)
        if captured := self._captured.get(key):
            for own, given in zip(captured.inputs, inputs, strict=True):
                own.copy_(given)
            captured.graph.replay()
            return captured.output
        inputs = [each.to(self._device) for each in inputs]
        if key not in self._seen or not self._is_possible:  # the first pass may compile and tune
            self._seen.add(key)
            return forward(*inputs)
        if len(self._captured) == _KEPT:
            self.clear()
        output = self._rehearse(forward, inputs)
        if self._is_possible:
            graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
            try:
                with torch.cuda.graph(graph, self._memory, self._stream):  # which runs nothing
                    written = forward(*inputs)
                self._captured[key] = _Captured(graph, inputs, written, self._adapters.pairs)
            except RuntimeError as error:
                torch.cuda.set_stream(usual)
                self._give_up(error)
        return output

    def _give_up(self, why: object) -> None:
        warnings.warn(f"This model runs without CUDA graphs: {why}", stacklevel=1)
        self._is_possible = False

    def _rehearse(self, forward: Forward, inputs: list[torch.Tensor]) -> torch.Tensor:
        """A real pass, which shows whether the model waits for the GPU, as no capture may."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = forward(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self._stream.synchronize()
        if any("a synchronizing" in str(each.message) for each in caught):
            self._give_up("its layers wait for the GPU")
        return output
