"""The sampler and both ways of running a model share these types."""

from array import array
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch


@dataclass(eq=False)
class TokenStream:
    """A stream holds the tokens and settings of one request while it is sampled."""

    session: str
    adapter: str
    ids: list[int]  # the prompt, and all that has been sampled
    prompt: int  # the prompt's length
    limit: int  # on the length of `ids`
    temperature: float
    decoder: Any
    wants_ids: bool
    cached: int = 0  # tokens of the prompt that it did not have to compute
    slots: "array[int]" = field(default_factory=lambda: array("q"))  # of its tokens, in a pool


class ModelRunner(Protocol):
    """A runner makes the model's forward passes, and keeps the caches between them."""

    def advance(self, streams: list[TokenStream]) -> tuple[list[TokenStream], torch.Tensor | None]:
        """Run one pass for streams of one adapter. Return those due a token, with their logits."""

    def release(self, stream: TokenStream) -> None:
        """Let go of a stream that has ended. Its session may come back with a longer prompt."""

    def clear(self) -> None:
        """Drop all caches, as none can be trusted after a pass has failed."""
