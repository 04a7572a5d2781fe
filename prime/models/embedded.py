"""The embedded model, as a backend. prime.engine.server describes the protocol."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator
from pathlib import Path

import msgspec

from prime.core.adapters import Adapter
from prime.core.events import Json, Notice, Progress, Report
from prime.engine.hardware import gpu_memory
from prime.engine.process import EngineProcess, require_extra
from prime.models.adapter_servers import AdapterServer
from prime.models.base import (
    ModelError,
    ModelProfile,
    ModelRequest,
    Outage,
    Overflow,
    Price,
    Stalled,
)


class EmbeddedBackend(AdapterServer):
    title, tempered = "the embedded engine", True

    def __init__(self, name: str, cache: Path) -> None:
        self.host, self.checkpoint = self, name
        self._adapter: Json = {}
        self._engine = EngineProcess(name, cache)
        self._hold: asyncio.StreamWriter | None = None  # the engine lives while one is open
        self._report: Report = lambda _: None

    async def connect(self, report: Report) -> ModelProfile:
        require_extra()
        await self.close()
        self._report = report
        reader, self._hold = await self._engine.connect()
        async for line in self._exchange(reader, self._hold, {}):
            if "notice" in line:
                report(Notice(line["notice"]))
            elif "progress" in line:
                report(Progress(*line["progress"]))
            else:
                facts = line["parameters"], Price(0, 0, 0), line["revision"]
                return ModelProfile(line["window"], False, *facts, vision=False)
        raise Outage(self._engine.obituary())

    async def adopt(self, adapter: Adapter, folder: Path) -> None:
        reader, writer = await self._engine.connect()
        with contextlib.closing(writer):
            async for line in self._exchange(
                reader, writer, named := {"adapter": str(folder.resolve())}
            ):
                if "window" in line:
                    self._adapter = named
                    return
        raise Outage(self._engine.obituary())

    async def rest(self) -> None:
        if gpu_memory():  # the engine ends, unless a session has it too
            await self.close()

    async def wake(self) -> None:
        if not self._hold:
            await self.connect(self._report)

    async def stream(self, request: ModelRequest) -> AsyncGenerator[Json]:
        if self._hold is None:
            await self.connect(self._report)
        reader, writer = await self._engine.connect()
        with contextlib.closing(writer):
            question = {"session": request.session, "niceness": os.nice(0), **request.body}
            question |= {"return_token_ids": request.wants_ids, **self._adapter}
            async for chunk in self._exchange(reader, writer, question, request.patience):
                yield chunk
                if "usage" in chunk:
                    return
        await self.close()
        raise Outage(self._engine.obituary())

    async def relay(self) -> None:
        return None

    async def close(self) -> None:
        if self._hold:
            self._hold.close()
            self._hold = None

    async def _exchange(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        question: Json,
        patience: float | None = None,
    ) -> AsyncGenerator[Json]:
        writer.write(msgspec.json.encode(question) + b"\n")
        with contextlib.suppress(ConnectionError):  # the caller finds the answer unfinished
            while raw := await _read_line(reader, patience):
                line = msgspec.json.decode(raw)
                if "error" in line:
                    raise (Overflow if line.get("overflow") else ModelError)(line["error"])
                yield line


async def _read_line(reader: asyncio.StreamReader, patience: float | None) -> bytes:
    try:
        async with asyncio.timeout(patience):
            return await reader.readline()
    except TimeoutError:
        raise Stalled(patience) from None
