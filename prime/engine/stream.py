"""One request while it is sampled, and what any way of running the model offers."""

from array import array
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch


@dataclass(eq=False)
class TokenStream:
    session: str
    adapter: str
    ids: list[int]  # the prompt, and all that has been sampled
    prompt: int  # its length
    limit: int  # on all of `ids`
    temperature: float
    decoder: Any
    tells_ids: bool
    cached: int = 0  # tokens of the prompt that it did not have to compute
    slots: "array[int]" = field(default_factory=lambda: array("q"))  # of its tokens, in a pool


class ModelRunner(Protocol):
    def advance(self, streams: list[TokenStream]) -> tuple[list[TokenStream], torch.Tensor | None]:
        """One pass for streams of one adapter. Returns those that need a token, with logits."""

    def release(self, stream: TokenStream) -> None:
        """It has ended. Its session may come back with a longer prompt."""

    def clear(self) -> None:
        """A pass has failed, so no cache can be trusted."""
