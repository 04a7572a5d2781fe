"""Calls in both directions over any channel that carries text in order."""

import asyncio
import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any

from prime_kernels.errors import CallFailed, KernelError
from prime_kernels.kernel import HostCall

_PIECE_CHARACTERS = 1024**2  # a gateway hangs up on a message of 10 MB
_ERRORS = {each.__name__: each for each in (CallFailed, KernelError)}


class ConnectionLost(KernelError):
    """The connection has ended."""


class RpcChannel:
    def __init__(self, send: Callable[[str], object], served: Mapping[str, HostCall]) -> None:
        self._send, self._served = send, served
        self._numbers, self._pieces = itertools.count(1), list[str]()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._work: dict[int, asyncio.Task[None]] = {}
        self.lost: str | None = None

    async def call(self, name: str, *arguments: Any) -> Any:
        if self.lost:
            raise ConnectionLost(self.lost)
        number = self.tell(name, *arguments)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        try:
            return await answer
        except asyncio.CancelledError:
            self._write("cancel", number)
            raise
        finally:
            del self._answers[number]

    def tell(self, name: str, *arguments: Any) -> int:
        """A call whose answer is not awaited."""
        self._write("call", number := next(self._numbers), name, arguments)
        return number

    def receive(self, piece: str) -> None:
        self._pieces.append(piece)
        if not piece.endswith("\n"):
            return
        message, self._pieces = json.loads("".join(self._pieces)), []
        answer = self._answers.get(message[1])
        match message:
            case ["call", number, name, arguments]:
                self._work[number] = asyncio.ensure_future(self._answer(number, name, arguments))
            case ["cancel", number] if number in self._work:
                self._work[number].cancel()
            case ["value", _, value] if answer and not answer.done():
                answer.set_result(value)
            case ["error", _, kind, text] if answer and not answer.done():
                answer.set_exception(_ERRORS.get(kind, KernelError)(text))

    def close(self, why: str) -> None:
        self.lost = self.lost or why
        for task in self._work.values():
            task.cancel()
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(ConnectionLost(self.lost))

    async def _answer(self, number: int, name: str, arguments: list[Any]) -> None:
        try:
            self._write("value", number, await self._served[name](*arguments))
        except Exception as error:  # noqa: BLE001 - raised again at the other end
            self._write("error", number, type(error).__name__, str(error) or repr(error))
        finally:
            del self._work[number]

    def _write(self, *message: Any) -> None:
        line = "" if self.lost else json.dumps(message) + "\n"
        for start in range(0, len(line), _PIECE_CHARACTERS):
            self._send(line[start : start + _PIECE_CHARACTERS])
