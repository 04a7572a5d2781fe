"""The engine's process: `python -m prime.engine.server MODEL SOCKET`.

A client sends one line of JSON and reads lines back. An empty object asks how loading goes, up
to the model's facts; a chat request gets OpenAI-shaped chunks, and hanging up cancels it. The
process ends with its last connection.
"""

import asyncio
import contextlib
import fcntl
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from prime.core.events import Json
from prime.engine.process import LINE_BYTES

if TYPE_CHECKING:
    from prime.engine.sampler import Sampler

_FIRST_CLIENT_SECONDS = 10
_YIELD_SECONDS = 0.2


class Engine:
    def __init__(self, model: str) -> None:
        self._news: list[Json] = []
        self._clients = 0
        self._sampling: list[int] = []  # the niceness of each request that is under way
        self._thread = ThreadPoolExecutor(1)  # requests take turns, a token at a time
        self._loaded = asyncio.wrap_future(self._thread.submit(self._load, model))
        self.deserted = asyncio.Event()
        asyncio.get_running_loop().call_later(_FIRST_CLIENT_SECONDS, self._leave_if_deserted)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._clients += 1
        with contextlib.suppress(ConnectionError, msgspec.DecodeError), contextlib.closing(writer):
            answer = asyncio.create_task(
                self._answer(msgspec.json.decode(await reader.readline()), writer)
            )
            try:
                await reader.read()  # until the client hangs up
            finally:
                answer.cancel()
        self._clients -= 1
        self._leave_if_deserted()

    def _leave_if_deserted(self) -> None:
        if not self._clients:
            self.deserted.set()

    async def _answer(self, request: Json, writer: asyncio.StreamWriter) -> None:
        def send(line: Json) -> None:
            writer.write(msgspec.json.encode(line) + b"\n")

        try:
            told = len(self._news) if self._loaded.done() else 0
            while not self._loaded.done():
                await asyncio.wait([self._loaded], timeout=0.1)
                for line in self._news[told:]:
                    send(line)
                    told += 1
            sampler = self._loaded.result()
            if not request:
                send({"window": sampler.window, "parameters": sampler.parameters})
                return
            await self._sample(sampler.stream(request), request.get("niceness", 0), send)
        except Exception as error:  # noqa: BLE001 - the client reports it
            traceback.print_exc()
            send({"error": str(error) or repr(error)})

    async def _sample(
        self, chunks: Iterator[Json], niceness: int, send: Callable[[Json], None]
    ) -> None:
        """A request from a process of lower priority, such as learning, waits for the others."""
        self._sampling.append(niceness)
        try:
            while chunk := await asyncio.wrap_future(self._thread.submit(next, chunks, None)):
                send(chunk)
                while niceness > min(self._sampling):
                    await asyncio.sleep(_YIELD_SECONDS)
                    send({"choices": []})  # a sign of life
        finally:
            self._sampling.remove(niceness)

    def _load(self, model: str) -> "Sampler":
        from prime.engine import weights

        try:
            folder = weights.fetch(model, self._news.append)
        except weights.UNREACHABLE as error:
            raise RuntimeError(
                f"{model} is no folder, and could not be downloaded from huggingface.co. "
                f"Check its name, the network and the disk. ({' '.join(str(error).split())})"
            ) from error
        from prime.engine.sampler import Sampler

        try:
            return Sampler(folder)
        except Exception as error:
            remedy = "Use a chat model in transformers' format that fits this machine's memory"
            raise RuntimeError(f"{model} could not be loaded. {remedy}. ({error})") from error


async def main(model: str, socket: Path) -> None:
    with socket.with_suffix(".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        engine = Engine(model)
        await asyncio.start_unix_server(engine.serve, socket, limit=LINE_BYTES)
        await engine.deserted.wait()
        socket.unlink(missing_ok=True)
        os._exit(0)  # a thread that downloads or samples cannot be asked to stop


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], Path(sys.argv[2])))
