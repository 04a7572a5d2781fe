"""The side channel from a cell to the host: out on iopub, and back on the control channel."""

from __future__ import annotations

import contextlib
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

_kernel: Any = None
_answers: dict[str, Future[dict[str, Any]]] = {}


class HelperError(Exception):
    """A helper could not do what was asked. The message says what to do instead."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]  # the helper's own frames would be noise


def connect(kernel: Any) -> None:
    global _kernel
    _kernel = kernel
    kernel.control_handlers["prime_reply"] = _receive


def call(name: str, *arguments: Any) -> Any:
    """Use one of the host's powers and wait for its answer. Any thread may do so."""
    key = uuid.uuid4().hex
    _answers[key] = Future()
    try:
        _send("prime_call", {"id": key, "name": name, "arguments": arguments})
        answer = _answers[key].result()
    finally:
        del _answers[key]
    if "error" in answer:
        raise HelperError(answer["error"])
    return answer["value"]


@contextlib.contextmanager
def off_the_clock() -> Iterator[None]:
    """Keep the time in this block from counting towards the cell's timeout."""
    if threading.current_thread() is not threading.main_thread():
        yield  # the cell itself may be busy, or hung
        return
    _send("prime_waiting", {"waiting": True})
    try:
        yield
    finally:
        _send("prime_waiting", {"waiting": False})


def _send(kind: str, content: dict[str, Any]) -> None:
    _kernel.session.send(_kernel.iopub_socket, kind, content)


def _receive(_stream: Any, _identity: Any, message: dict[str, Any]) -> None:
    if waiting := _answers.get(message["content"]["id"]):
        waiting.set_result(message["content"])
