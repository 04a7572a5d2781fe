"""A CUDA graph launches the thousand small kernels of a decoding pass as one."""

import warnings
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from prime.engine.projections import LoadedAdapters

_MOST_GRAPHS = 64
Forward = Callable[..., torch.Tensor]


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]
    output: torch.Tensor
    adapter: object  # whose tensors it reads, so they must live


def bucket(size: int) -> int:
    """Round a size up to 1, 2, 3, 4, 6, 8, 12 and so on, so that few shapes are captured."""
    power_of_two = 1 << (size - 1).bit_length()
    return power_of_two * 3 // 4 if size <= power_of_two * 3 // 4 else power_of_two


class CudaGraphs:
    """This cache captures a graph for each adapter and shape of input, and replays it."""

    def __init__(self, adapters: LoadedAdapters, device: torch.device) -> None:
        self._adapters = adapters
        self._device = device
        self._stream = torch.cuda.Stream()
        self._can_capture = True
        self._seen: set[Hashable] = set()
        self.clear()

    def clear(self) -> None:
        """Drop all graphs, as is needed when a tensor that they read has moved."""
        self._captured: dict[Hashable, _Captured] = {}
        self._memory = torch.cuda.graph_pool_handle()

    def run(self, forward: Forward, inputs: list[torch.Tensor]) -> torch.Tensor:
        """Run a pass, from its graph if there is one. The next call may overwrite the result."""
        key = id(self._adapters.pairs), *(each.shape for each in inputs)
        if captured := self._captured.get(key):
            for static_input, given in zip(captured.inputs, inputs, strict=True):
                static_input.copy_(given)
            captured.graph.replay()
            return captured.output
        inputs = [each.to(self._device) for each in inputs]
        if key not in self._seen or not self._can_capture:  # the first pass may compile and tune
            self._seen.add(key)
            return forward(*inputs)
        if len(self._captured) == _MOST_GRAPHS:
            self.clear()
        output = self._warm_up(forward, inputs)
        if self._can_capture:
            graph = torch.cuda.CUDAGraph()
            previous_stream = torch.cuda.current_stream()
            try:
                with torch.cuda.graph(graph, self._memory, self._stream):  # which runs nothing
                    static_output = forward(*inputs)
                self._captured[key] = _Captured(graph, inputs, static_output, self._adapters.pairs)
            except RuntimeError as error:
                torch.cuda.set_stream(previous_stream)
                self._give_up(error)
        return output

    def _give_up(self, why: object) -> None:
        warnings.warn(f"This model runs without CUDA graphs: {why}", stacklevel=1)
        self._can_capture = False

    def _warm_up(self, forward: Forward, inputs: list[torch.Tensor]) -> torch.Tensor:
        """Run a real pass, and give up on graphs if it waits for the GPU, as no capture may."""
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
