"""Updates are projected away from the inputs of rehearsed tasks, so that they change those little.

A LoRA layer adds B·A·x to its output. If the rows of A have almost no part along the directions
that x takes in general tasks, the layer adds almost nothing there, whatever B comes to be.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from prime_trainer.learner import Stopped
from prime_trainer.packing import pack
from prime_trainer.policy import Policy
from prime_trainer.rows import TokenRow

_DIRECTIONS = 256  # of each layer's input
_PACK_TOKENS = 4096
_HALVED_AT = 2  # A direction keeps half of an update if it has so many times the mean energy.

Directions = dict[str, torch.Tensor]  # by the name of each LoRA layer: [directions, width]


class Projection:
    """A projection shrinks each layer's A along the directions that rehearsed inputs take most."""

    def __init__(self, policy: Policy, directions: Directions) -> None:
        layers = policy.lora_inputs
        self._pairs = [(layers[name][1], each) for name, each in directions.items()]

    def project_weights(self) -> None:
        """Project a new adapter's weights, which are random."""
        for weight, directions in self._pairs:
            weight.data -= _along(weight.data, directions)

    def project_gradients(self) -> None:
        for weight, directions in self._pairs:
            if weight.grad is not None:
                weight.grad -= _along(weight.grad, directions)

    @contextlib.contextmanager
    def projecting_update(self) -> Iterator[None]:
        """Project what the optimiser adds, as Adam turns a gradient by scaling each entry."""
        before = [weight.data.clone() for weight, _ in self._pairs]
        yield
        for (weight, directions), old in zip(self._pairs, before, strict=True):
            weight.data -= _along(weight.data - old, directions)


def main_directions(
    policy: Policy, rows: list[TokenRow], is_stopped: Callable[[], bool]
) -> Directions:
    """Return the main directions of each layer's input, by the run's first weights.

    A direction's squared length is the share of an update along it that is to be taken away.
    """
    sketches: Directions = {}
    latest: list[Any] = [None, None]  # an input and its sketch, which several layers may share

    def observe(name: str, _: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        if is_stopped():
            raise Stopped
        if arguments[0] is not latest[0]:
            latest[:] = arguments[0], _sketch(arguments[0], sketches.get(name))
        sketches[name] = latest[1]

    tokens = 0
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # Compiled layers skip hooks.
        for name, (layer, _) in policy.lora_inputs.items():
            stack.enter_context(layer.register_forward_pre_hook(functools.partial(observe, name)))
        for each in pack(rows, _PACK_TOKENS, branches=policy.branches):
            with policy.computing():
                policy.read(each)
            tokens += len(each.tokens)
    for sketch in set(sketches.values()):
        energy = sketch.square().sum(-1, keepdim=True)
        sketch /= (energy + _HALVED_AT * tokens / sketch.shape[1]).sqrt()
    return sketches


def _sketch(inputs: torch.Tensor, earlier: torch.Tensor | None) -> torch.Tensor:
    """Return the main singular vectors of these and earlier inputs, times their singular values."""
    rows = inputs.flatten(0, -2).cpu().float()  # This spares a card's memory.
    # Each token counts alike, though a few have inputs that are thousands of times as large.
    rows = torch.nn.functional.normalize(rows, dim=-1)
    if earlier is not None:
        rows = torch.cat([earlier, rows])
    with torch.autocast("cpu", enabled=False):
        _, values, vectors = torch.svd_lowrank(rows, min(_DIRECTIONS, *rows.shape), niter=1)
    return (vectors * values).T.contiguous()


def _along(rows: torch.Tensor, directions: torch.Tensor) -> torch.Tensor:
    return rows @ directions.T @ directions
