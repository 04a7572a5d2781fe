"""This module carries remote procedure calls over any transport that delivers text in order."""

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
    """An RPC channel calls the functions of the other end, and serves its own to that end."""

    def __init__(self, send: Callable[[str], object], served: Mapping[str, HostCall]) -> None:
        self._send = send
        self._served = served
        self._numbers = itertools.count(1)
        self._pieces: list[str] = []
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self.lost: str | None = None  # why the channel has closed, if it has

    async def call(self, name: str, *arguments: Any) -> Any:
        if self.lost:
            raise ConnectionLost(self.lost)
        number = self.notify(name, *arguments)
        answer = asyncio.get_running_loop().create_future()
        self._answers[number] = answer
        try:
            return await answer
        except asyncio.CancelledError:
            self._write("cancel", number)
            raise
        finally:
            del self._answers[number]

    def notify(self, name: str, *arguments: Any) -> int:
        """Send a call without waiting for its answer, and return the call's number."""
        number = next(self._numbers)
        self._write("call", number, name, arguments)
        return number

    def receive(self, piece: str) -> None:
        """Take in a piece of a message, and handle the message once a newline completes it."""
        self._pieces.append(piece)
        if not piece.endswith("\n"):
            return
        message = json.loads("".join(self._pieces))
        self._pieces = []
        answer = self._answers.get(message[1])
        match message:
            case ["call", number, name, arguments]:
                self._tasks[number] = asyncio.ensure_future(self._answer(number, name, arguments))
            case ["cancel", number] if number in self._tasks:
                self._tasks[number].cancel()
            case ["value", _, value] if answer and not answer.done():
                answer.set_result(value)
            case ["error", _, kind, text] if answer and not answer.done():
                answer.set_exception(_ERRORS.get(kind, KernelError)(text))

    def close(self, reason: str) -> None:
        """Cancel the calls that are being served, and fail those that wait for an answer."""
        self.lost = self.lost or reason
        for task in self._tasks.values():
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
            del self._tasks[number]

    def _write(self, *message: Any) -> None:
        if self.lost:
            return
        line = json.dumps(message) + "\n"
        for start in range(0, len(line), _PIECE_CHARACTERS):
            self._send(line[start : start + _PIECE_CHARACTERS])
