"""Sample from a transformers model, computing only what its session has not computed before."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.generation import TopKLogitsWarper, TopPLogitsWarper

from prime.core.events import Json

_PREFILL_TOKENS = 256  # at a time, which bounds both memory and the wait for a cancel
_SESSIONS = 4  # whose caches are kept
_REPLY_SHARE = 8  # by default a reply may take this fraction of the window, up to:
_REPLY_TOKENS = 8192


@dataclass
class _Prefix:
    """A KV cache, and the tokens that it holds."""

    cache: Any
    ids: list[int] = field(default_factory=list)


class Sampler:
    def __init__(self, folder: Path) -> None:
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        if not self._tokenizer.chat_template:
            raise ValueError(f"{folder} has no chat template. Use an instruction-tuned model.")
        # Most CPUs only emulate half precision.
        dtype = torch.float32 if device.type == "cpu" else "auto"
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=device)
        self._defaults = self._model.generation_config
        ends = self._defaults.eos_token_id
        self._ends = {self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self._prefixes: dict[str, _Prefix] = {}
        self.window: int = self._model.config.get_text_config().max_position_embeddings
        self.parameters: int = self._model.num_parameters()

    def stream(self, request: Json) -> Iterator[Json]:
        prompt = self._tokenizer.apply_chat_template(
            request["messages"],
            add_generation_prompt=True,
            return_dict=False,
            enable_thinking=request.get("reasoning_effort", "none") != "none",
        )
        if len(prompt) >= self.window:
            error = f"The prompt has {len(prompt)} tokens, and the context window {self.window}"
            yield {"error": error, "overflow": True}
            return
        allowed = request.get("max_tokens") or min(self.window // _REPLY_SHARE, _REPLY_TOKENS)
        prefix = self._take_prefix(request["session"], prompt)
        cached, written, finish = len(prefix.ids), 0, "length"
        for start in range(cached, len(prompt), _PREFILL_TOKENS):
            logits = self._extend(prefix, prompt[start : start + _PREFILL_TOKENS])
            yield {"choices": []}  # a sign of life
        decoder = DecodeStream(skip_special_tokens=True)
        while written < min(allowed, self.window - len(prompt)):
            token = self._pick(logits, request.get("temperature"))
            written += 1
            if token in self._ends:
                finish = "stop"
                break
            text = decoder.step(self._tokenizer.backend_tokenizer, token)
            yield {"choices": [{"delta": {"content": text}}]}
            logits = self._extend(prefix, [token])
        self._keep_prefix(request["session"], prefix)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": written}
        yield {
            "choices": [{"delta": {}, "finish_reason": finish}],
            "usage": {**usage, "prompt_tokens_details": {"cached_tokens": cached}},
        }

    def _take_prefix(self, session: str, prompt: list[int]) -> _Prefix:
        """The cache that shares most with the prompt, cut back to that. Sessions begin alike."""

        def shared(prefix: _Prefix) -> int:
            pairs = list(zip(prefix.ids, prompt[:-1], strict=False))  # the last gives the logits
            count = next((n for n, (old, new) in enumerate(pairs) if old != new), len(pairs))
            # Recurrent and sliding layers have forgotten their earlier states.
            return count if count == len(prefix.ids) or _is_full_attention(prefix.cache) else 0

        own = self._prefixes.pop(session, None)
        best = max([*filter(None, [own]), *self._prefixes.values()], key=shared, default=None)
        if not best or not (count := shared(best)):
            return _Prefix(DynamicCache(config=self._model.config))
        cache = best.cache if best is own else copy.deepcopy(best.cache)
        if count < len(best.ids):
            cache.crop(count - len(best.ids))
        return _Prefix(cache, best.ids[:count])

    def _keep_prefix(self, session: str, prefix: _Prefix) -> None:
        self._prefixes[session] = prefix
        if len(self._prefixes) > _SESSIONS:
            del self._prefixes[next(iter(self._prefixes))]

    def _extend(self, prefix: _Prefix, ids: list[int]) -> torch.Tensor:
        """Add tokens to the cache, and return the logits after them: [1, vocabulary]."""
        with torch.inference_mode():
            batch = torch.tensor([ids], device=self._model.device)
            output = self._model(batch, past_key_values=prefix.cache, logits_to_keep=1)
        prefix.ids += ids
        return output.logits[:, -1].float()

    def _pick(self, logits: torch.Tensor, temperature: float | None) -> int:
        defaults = self._defaults
        if temperature is None:
            temperature = (defaults.temperature or 1) if defaults.do_sample else 0
        if not temperature:
            return int(logits.argmax())
        logits = logits / temperature
        if defaults.top_k:
            logits = TopKLogitsWarper(defaults.top_k)(None, logits)
        if defaults.top_p:
            logits = TopPLogitsWarper(defaults.top_p)(None, logits)
        return int(torch.multinomial(logits.softmax(-1), 1))


def _is_full_attention(cache: Any) -> bool:
    return all(type(layer).__name__ == "DynamicLayer" for layer in cache.layers)
