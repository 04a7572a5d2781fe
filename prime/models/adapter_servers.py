"""Servers that can serve an adapter: how each takes one, and how it gives up its memory."""

import re
from pathlib import Path
from typing import ClassVar

from prime.core.adapters import GGUF, Adapter
from prime.core.events import Json
from prime.models.base import ModelError, Outage
from prime.models.http import Endpoint

_LOADED = re.compile(r"already (been )?loaded", re.I)


class AdapterServer:
    title: ClassVar[str]
    ids_request: ClassVar[Json] = {}  # makes it return the tokens that it read and sampled
    tempered: ClassVar[bool] = False  # whether its log-probabilities are at the temperature
    merges: ClassVar[bool] = False  # whether it needs an adapter merged into its GGUF file
    is_here = True  # on this machine
    checkpoint: str | None = None  # its weights in transformers' format, if it says
    gguf: Path | None = None

    async def adopt(self, adapter: Adapter, folder: Path) -> None:
        """Use the adapter for this object's requests. Those of others are not touched."""
        raise NotImplementedError

    async def forget(self, adapter: Adapter) -> None:
        pass

    async def obstacle(self) -> str | None:
        """Why it would not take an adapter."""
        return None

    async def can_rest(self) -> bool:
        return True

    async def rest(self) -> None:
        """Give the GPU to the trainer."""

    async def wake(self) -> None:
        pass


class HttpAdapterServer(AdapterServer):
    def __init__(self, endpoint: Endpoint, name: str) -> None:
        self._endpoint, self._base = endpoint, name
        self.is_here = endpoint.is_here
        self.name = name  # for requests


class Sglang(HttpAdapterServer):
    title, tempered = "SGLang", True
    ids_request: ClassVar[Json] = dict.fromkeys(
        ["logprobs", "return_input_ids_in_sglext", "return_output_ids_in_sglext"], True
    )
    _REMEDY = "Start it with --enable-lora --max-lora-rank 16 --lora-target-modules all"

    async def adopt(self, adapter: Adapter, folder: Path) -> None:
        await _load(self._endpoint, "/load_lora_adapter", adapter, folder, self._REMEDY)
        self.name = f"{self._base}:{adapter.served_name}"

    async def forget(self, adapter: Adapter) -> None:
        await self._endpoint.describe("/unload_lora_adapter", {"lora_name": adapter.served_name})

    async def can_rest(self) -> bool:
        return False


class Vllm(HttpAdapterServer):
    title = "vLLM"
    ids_request: ClassVar[Json] = {"logprobs": True, "return_token_ids": True}
    _sleeps = True  # until it turns out to have no sleep mode
    _REMEDY = "Start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True"

    async def adopt(self, adapter: Adapter, folder: Path) -> None:
        await _load(self._endpoint, "load_lora_adapter", adapter, folder, self._REMEDY)
        self.name = adapter.served_name

    async def forget(self, adapter: Adapter) -> None:
        await self._endpoint.describe("unload_lora_adapter", {"lora_name": adapter.served_name})

    async def obstacle(self) -> str | None:
        routes = (await self._endpoint.describe("/openapi.json")).get("paths")
        lacks = routes and "/v1/load_lora_adapter" not in routes
        return f"This vLLM takes no adapters. {self._REMEDY}." if lacks else None

    async def is_asleep(self) -> bool | None:
        """None unless it has sleep mode."""
        said = await self._endpoint.describe("/is_sleeping") if self._sleeps else {}
        self._sleeps = bool(said)
        return said.get("is_sleeping")

    async def can_rest(self) -> bool:
        return await self.is_asleep() is not None

    async def rest(self) -> None:
        if await self.is_asleep() is False:
            await self._endpoint.send("/sleep", {})  # at level 1, which keeps its weights in RAM

    async def wake(self) -> None:
        if await self.is_asleep():
            await self._endpoint.send("/wake_up", {})


class LlamaCpp(HttpAdapterServer):
    title, merges = "llama.cpp", True

    async def adopt(self, adapter: Adapter, folder: Path) -> None:
        if self.gguf != folder / GGUF:
            raise ModelError(f"Start llama-server with -m {folder / GGUF}.")

    async def can_rest(self) -> bool:
        return False


async def _load(endpoint: Endpoint, path: str, adapter: Adapter, folder: Path, remedy: str) -> None:
    try:
        await endpoint.send(path, {"lora_name": adapter.served_name, "lora_path": str(folder)})
    except Outage:
        raise
    except ModelError as error:
        if not _LOADED.search(str(error)):  # by another session
            cause = str(error).partition(". Check --model")[0]
            raise ModelError(f"{cause}. {remedy}, where it can read {folder}.") from error
