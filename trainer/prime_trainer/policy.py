"""The policy gives the log-probabilities that the losses are computed from."""

import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from peft.helpers import disable_input_dtype_casting
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedModel
from trl.kernels.chunked_logprob import ChunkedLogProbFunction

from prime_trainer import devices, layers
from prime_trainer.layer_names import LANGUAGE_MODEL, PEFT_PREFIX, plain_name, stored_layers
from prime_trainer.packing import Pack
from prime_trainer.tree import TreeLayout

# Every server takes adapters on these, and they have a place in a GGUF file.
_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
TARGETS = [*_ATTENTION, "gate_proj", "up_proj", "down_proj"]
LIKELIEST = 50
_TRAINED = "default"
_TEACHER = "teacher"
_LEAST_KEPT = 0.1  # of the activations: each layer's input, and all of the layer that is at work
_TOKEN_CHUNK = 512
_VOCABULARY_CHUNKS = {"cpu": 2048, "cuda": 32_768}


class Policy:
    """A policy is a frozen model with a trainable LoRA adapter, which scores packs of tokens."""

    def __init__(
        self,
        checkpoint: str,
        start: str | None,
        rank: int,
        dtype: torch.dtype | None = None,
        bits: int = 16,
    ) -> None:
        self.device = devices.best_device()
        self._dtype = dtype or devices.best_dtype(self.device)
        base = _load(checkpoint, self.device, self._dtype, bits)
        self._config = base.config.get_text_config()
        body_name = _language_model_name(base)
        self._body = base.get_submodule(body_name)
        self._stored_layers = stored_layers(Path(checkpoint))
        self._head = base.get_output_embeddings()
        self.branches = layers.rewire(base)
        self.slow_path_notice = layers.slow_path_notice(base)
        if start:
            names = {LANGUAGE_MODEL: f"{body_name}."}
            self.model = PeftModel.from_pretrained(
                base, start, is_trainable=True, key_mapping=names
            )
            self.model.load_adapter(start, _TEACHER, key_mapping=names)
        else:
            config = LoraConfig(
                r=rank,
                lora_alpha=2 * rank,
                target_modules=_targets(base),  # SGLang takes no pattern here
                exclude_modules=f"(?!{re.escape(body_name)}|language_model).*",
                task_type="CAUSAL_LM",
            )
            self.model = get_peft_model(base, config)
        self.model.eval()  # no dropout: a token must have the probability that it was sampled at
        self.weights = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self.tokens_in_memory = self._tokens_that_fit()  # with the activations of all layers
        self.offloads = False  # whether saved activations go to the host's memory
        self._recomputed = 0.0
        decoders = layers.decoder_layers(self._body)
        for at, layer in enumerate(decoders):
            layer.forward = functools.partial(self._run_layer, at / len(decoders), layer.forward)

    def recomputed(self, tokens: int) -> float:
        """Return the share of layers that the backward pass runs again, for lack of memory."""
        return (
            0
            if tokens <= self.tokens_in_memory
            else min(1 - self.tokens_in_memory / tokens + _LEAST_KEPT, 1)
        )

    @property
    def most_tokens(self) -> int:
        """Return how many tokens fit in memory if all layers are run again."""
        return int(self.tokens_in_memory / _LEAST_KEPT)

    @property
    def lora_inputs(self) -> dict[str, tuple[torch.nn.Module, torch.Tensor]]:
        """Return each adapted layer by its name, with the weight A that takes its input."""
        return {
            name: (layer, layer.lora_A[_TRAINED].weight)
            for name, layer in self.model.named_modules()
            if isinstance(layer, LoraLayer)
        }

    def score(
        self, pack: Pack, others: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return log-probabilities of the rows' tokens, [places], and of `others`, [places, k]."""
        return self._score(pack, self._hidden(pack), others)

    def teach(self, pack: Pack) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the likeliest tokens and their log-probabilities, by the run's first weights."""
        with torch.no_grad(), self._as_teacher():
            hidden = self._hidden(pack)
            count = min(LIKELIEST, len(self._head.weight))
            chunks = hidden.split(_TOKEN_CHUNK)
            ids = torch.cat([self._head(chunk).topk(count).indices for chunk in chunks])
            return ids, self._score(pack, hidden, ids)[1]

    def read(self, pack: Pack) -> None:
        """Run the pack through the run's first weights, for hooks to see."""
        with torch.no_grad(), self._as_teacher():
            self._hidden(pack)

    def save(self, folder: str) -> None:
        """Write the adapter as a PEFT folder, with each layer named as in the checkpoint."""
        tensors = {}
        state = get_peft_model_state_dict(self.model, save_embedding_layers=False)
        for key, tensor in state.items():
            layer, lora, part = key.partition(".lora_")
            if stored := self._stored_layers.get(plain_name(layer)):
                layer = PEFT_PREFIX + stored[0]
            tensors[layer + lora + part] = tensor
        self.model.peft_config[_TRAINED].save_pretrained(folder)
        save_file(tensors, Path(folder, "adapter_model.safetensors"), {"format": "pt"})

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Set up the precision, attention and offloading for a pass and its backward pass.

        The adapter is kept in full precision.
        """
        half = self._dtype != torch.float32
        with (
            torch.autocast(self.device.type, self._dtype, enabled=half),
            disable_input_dtype_casting(self.model),
            devices.attention_for_any_length(),
            torch.autograd.graph.save_on_cpu() if self.offloads else contextlib.nullcontext(),
        ):
            yield

    def _hidden(self, pack: Pack) -> torch.Tensor:
        """Return the hidden state that predicts each place: [places, width]."""
        tensor = functools.partial(torch.tensor, device=self.device)
        self._recomputed = self.recomputed(len(pack.tokens)) if torch.is_grad_enabled() else 0
        layout_arguments: dict[str, Any] = {}
        if self.branches:
            tree = TreeLayout(pack, self.device, self._dtype)
            layout_arguments = {"layout": tree, "position_ids": tensor([pack.positions])}
        hidden = self._body(
            tensor([pack.tokens]), use_cache=False, **layout_arguments
        ).last_hidden_state[0]
        return hidden[tensor(pack.sources)].to(self._dtype)

    def _score(
        self, pack: Pack, hidden: torch.Tensor, others: torch.Tensor | None
    ) -> tuple[torch.Tensor, Any]:
        """Score with the loss kernel of TRL's SFTTrainer, which never holds all the logits."""
        config = self._config
        head = self._head
        scale = getattr(config, "logit_scale", None) or 1 / getattr(config, "logits_scaling", 1)
        cap = getattr(config, "final_logit_softcapping", None)
        chunk = _VOCABULARY_CHUNKS.get(self.device.type, _VOCABULARY_CHUNKS["cpu"])
        own = [row.tokens[place] for row in pack.rows for place in row.places]
        own_ids = torch.tensor(own, device=self.device)
        temperatures = [each for row in pack.rows for each in row.temperatures]
        of_own = torch.zeros(len(own), device=self.device)
        of_others = None if others is None else torch.zeros(others.shape, device=self.device)
        for temperature in sorted(set(temperatures)):
            at = torch.tensor(
                [n for n, each in enumerate(temperatures) if each == temperature],
                device=self.device,
            )
            found = ChunkedLogProbFunction.apply(
                hidden[at],
                head.weight,
                head.bias,
                own_ids[at],
                temperature,
                chunk,
                cap,
                scale,
                ("log_probs",),
                None,
                None if others is None else others[at],
            )
            of_own[at] = found[0]
            if of_others is not None:
                of_others[at] = found[-1]
        return of_own, of_others

    def _run_layer(self, depth: float, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """Run a layer, with gradient checkpointing if it is in the share that is recomputed."""
        if depth < self._recomputed:
            return torch.utils.checkpoint.checkpoint(forward, *args, use_reentrant=False, **kwargs)
        return forward(*args, **kwargs)

    @contextlib.contextmanager
    def _as_teacher(self) -> Iterator[None]:
        if _TEACHER not in self.model.peft_config:
            with self.model.disable_adapter():
                yield
            return
        self.model.set_adapter(_TEACHER)
        try:
            yield
        finally:
            self.model.set_adapter(_TRAINED)

    def _tokens_that_fit(self) -> int:
        """Estimate how many tokens' activations fit. Running out of memory corrects the guess."""
        config = self._config
        cuda = self.device.type == "cuda"
        free = torch.cuda.mem_get_info()[0] if cuda else psutil.virtual_memory().available // 2
        mlp_width = getattr(config, "intermediate_size", 4 * config.hidden_size)
        values_per_token = config.num_hidden_layers * (20 * config.hidden_size + 5 * mlp_width)
        if self.branches and devices.takes_gpu_path():
            values_per_token *= 0.7  # compiled layers keep less
        return int(0.7 * free / values_per_token / self._dtype.itemsize)


def _targets(model: Any) -> list[str]:
    """Return the projections to adapt. PEFT would adapt fused experts, which no server takes."""
    has_experts = any(".experts." in name for name, _ in model.named_parameters())
    return _ATTENTION if has_experts else TARGETS


def _language_model_name(model: Any) -> str:
    """Return the name of the innermost model that embeds tokens, which has no tower and no head."""
    embeddings = model.get_input_embeddings()
    names: list[str] = [
        name
        for name, each in model.named_modules()
        if isinstance(each, PreTrainedModel) and embeddings in each.modules()
    ]
    return names[-1]


def _load(checkpoint: str, device: torch.device, dtype: torch.dtype, bits: int) -> Any:
    options: dict[str, Any] = {"dtype": dtype, "device_map": device}
    if bits == 4:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    model = AutoModelForCausalLM.from_pretrained(checkpoint, **options)
    for each in model.modules():
        if hasattr(each, "support_avx512bf16_for_cpu"):  # a layout that has no backward pass
            each.support_avx512bf16_for_cpu = False
    return model
