"""In a pack, each token attends to its ancestors, and goes on from its parent's state."""

from itertools import pairwise

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from prime_trainer import devices
from prime_trainer.packing import Pack
from prime_trainer.recurrent import Recurrent

_BLOCK_TOKENS = 128


class TreeLayout:
    """Attention goes in blocks of queries, which each read only the keys that they can see.

    On a GPU a block runs to a leaf, so flash attention serves it with no mask and no padding.
    """

    def __init__(self, pack: Pack, device: torch.device, dtype: torch.dtype) -> None:
        self._branches = pack.branches()
        self._is_flash = pack.is_line or devices.takes_gpu_path()
        ends = torch.tensor(pack.ends)
        order = torch.arange(len(pack.tokens))
        turns = [at for at, (a, b) in enumerate(pairwise(pack.positions), 1) if b <= a]
        blocks = order.tensor_split(turns) if self._is_flash else order.split(_BLOCK_TOKENS)
        keys = [order[(order <= block[-1]) & (ends > block[0])] for block in blocks]
        self._masks = [
            _flash_mask(len(block), len(seen))
            if self._is_flash
            else _mask(block, seen, ends).to(device, dtype)
            for block, seen in zip(blocks, keys, strict=True)
        ]
        self._queries = [len(x) for x in blocks]
        self._seen = [len(x) for x in keys]
        self._keys = torch.cat(keys).to(device)

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        keys, values = (x.index_select(2, self._keys).split(self._seen, 2) for x in (key, value))
        blocks = zip(query.split(self._queries, 2), keys, values, self._masks, strict=True)
        attend = _flash if self._is_flash else _unfused
        return torch.cat([attend(*block, scale).transpose(1, 2) for block in blocks], 1)

    def recur(self, layer: Recurrent, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        sizes = [branch.size for branch in self._branches]
        states = [layer.blank(1)]
        outputs = []
        for branch, *parts in zip(
            self._branches, *(x.split(sizes, 1) for x in inputs), strict=True
        ):
            output, state = layer.advance(states[branch.depth], *parts)
            states[branch.depth + 1 :] = [state]
            outputs.append(output)
        return torch.cat(outputs, 1)


def _flash_mask(queries: int, keys: int) -> torch.Tensor | None:
    return causal_lower_right(queries, keys) if keys > queries else None


def _mask(block: torch.Tensor, keys: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Return the mask to add to the scores: [queries, keys]."""
    return torch.where((keys <= block[:, None]) & (block[:, None] < ends[keys]), 0, -torch.inf)


def _flash(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
) -> torch.Tensor:
    if query.dtype == torch.float32:  # whose lean kernel on a GPU wants a key for each query head
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )


def _unfused(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, scale: float
) -> torch.Tensor:
    """Compute attention with plain matrix products.

    On a CPU, that is twice as fast in half precision as the fused kernel.
    """
    heads = key.shape[1]
    # Queries that share a head go in as more rows, so that its keys are not copied for each.
    grouped = query.reshape(1, heads, -1, query.shape[-1])
    scores = grouped * scale @ key.mT + mask.repeat(query.shape[1] // heads, 1)
    return (scores.softmax(-1) @ value).reshape(query.shape)
