"""The embedder turns sentences into vectors with an ONNX model."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from prime_skills.entry import SkillError

SMALL = "Xenova/all-MiniLM-L6-v2"  # 23 MB, and a query takes milliseconds on one core
_SMALL_SIZE = 384  # the length of its vectors
_CHARACTERS = 1000


class Embedder:
    """An embedder loads a model, downloading it if need be, and returns a vector for each text."""

    def __init__(self, name: str, cache: Path, announce: Callable[[str], None]) -> None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType
        from loguru import logger

        logger.disable("fastembed")  # it would write over the TUI
        with contextlib.suppress(ValueError):  # it is known already
            source = ModelSource(hf=SMALL)
            file = "onnx/model_quantized.onnx"
            TextEmbedding.add_custom_model(SMALL, PoolingType.MEAN, True, source, _SMALL_SIZE, file)
        self.name = name
        try:
            self.size: int = TextEmbedding.get_embedding_size(name)
            try:
                self._model = TextEmbedding(name, str(cache), 1, local_files_only=True)
            except (ValueError, OSError):
                announce(f"Downloading the embedder {name} from huggingface.co to {cache}.")
                self._model = TextEmbedding(name, str(cache), 1)
        except Exception as error:  # onnxruntime's own have no common base
            raise SkillError(
                f"The embedder {name} cannot be had, so searches go by words alone. "
                f'Set embedder = "none" to leave it at that. ({str(error)[:200]})'
            ) from error

    def __call__(self, texts: Sequence[str]) -> list[Any]:
        return list(self._model.embed([text[:_CHARACTERS] for text in texts], batch_size=8))
