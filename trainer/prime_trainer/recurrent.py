"""Qwen3.5's recurrent layer, with its state in the caller's hands, so that it can branch."""

import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import silu, softplus

from prime_trainer.compiler import has_compiler

ORIGINALS = "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"
Rule = Callable[..., tuple[torch.Tensor, torch.Tensor]]


class RecurrentState(NamedTuple):
    tail: torch.Tensor  # [lines, taps - 1, channels], the last inputs of the convolution
    memory: torch.Tensor  # [lines, heads, key size, value size], in full precision


class Recurrent(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original

    def forward(self, hidden_states: torch.Tensor, *, layout: Any, **_: Any) -> torch.Tensor:
        own, hidden = self.original, hidden_states
        decay = -own.A_log.float().exp() * softplus(own.in_proj_a(hidden).float() + own.dt_bias)
        inputs = own.in_proj_qkv(hidden), decay, own.in_proj_b(hidden).sigmoid()
        mixed, gate = _recur(layout, self, inputs), own.in_proj_z(hidden)
        normed = own.norm(mixed.reshape(-1, own.head_v_dim), gate.reshape(-1, own.head_v_dim))
        return own.out_proj(normed.reshape(gate.shape))

    def blank(self, lines: int) -> RecurrentState:
        own, like = self.original, self.original.conv1d.weight
        memory = lines, own.num_v_heads, own.head_k_dim, own.head_v_dim
        tail = like.new_zeros(lines, own.conv_kernel_size - 1, own.conv_dim)
        return RecurrentState(tail, like.new_zeros(memory, dtype=torch.float32))

    def advance(
        self, state: RecurrentState, mixed: torch.Tensor, decay: torch.Tensor, rate: torch.Tensor
    ) -> tuple[torch.Tensor, RecurrentState]:
        """Each input is [lines, tokens, width]."""
        joined, tokens = torch.cat([state.tail, mixed], 1), mixed.shape[1]
        by_chunk, by_token = _rules(mixed.is_cuda)
        rule = by_token if tokens == 1 and not torch.is_grad_enabled() else by_chunk
        made, memory = rule(
            *self.convolve(joined),
            g=decay,
            beta=rate,
            initial_state=state.memory,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return made, RecurrentState(joined[:, tokens:], memory)

    def convolve(self, joined: torch.Tensor) -> list[torch.Tensor]:
        """Queries, keys and values: [lines, tokens, heads, size]. Slices fuse when compiled."""
        own = self.original
        taps, tokens = own.conv1d.weight[:, 0].T.float(), joined.shape[1] - own.conv_kernel_size + 1
        summed = sum(joined[:, at : at + tokens] * taps[at] for at in range(len(taps)))
        *pair, value = silu(summed).to(joined.dtype).split([*[own.key_dim] * 2, own.value_dim], -1)
        copies = own.num_v_heads // own.num_k_heads
        pair = [x.unflatten(-1, (-1, own.head_k_dim)).repeat_interleave(copies, 2) for x in pair]
        return [*pair, value.unflatten(-1, (-1, own.head_v_dim))]


def has_kernels() -> bool:
    return all(map(importlib.util.find_spec, ("fla", "triton"))) and has_compiler()


@functools.cache
def _rules(on_gpu: bool) -> tuple[Rule, Rule]:
    if on_gpu and has_kernels():
        from fla.ops import gated_delta_rule as fla

        return fla.chunk_gated_delta_rule, fla.fused_recurrent_gated_delta_rule
    from transformers.models.qwen3_5 import modeling_qwen3_5 as plain

    # Wrapped, some versions hand a CPU's tensors to the GPU's kernels.
    by_chunk, by_token = plain.torch_chunk_gated_delta_rule, plain.torch_recurrent_gated_delta_rule
    return inspect.unwrap(by_chunk), inspect.unwrap(by_token)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _recur(layout: Any, layer: Recurrent, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return layout.recur(layer, inputs)
