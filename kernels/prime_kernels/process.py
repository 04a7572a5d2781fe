"""This module holds the host's handle on a running kernel or command."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
from pathlib import Path

from prime_kernels.output import OutputCapture

_PIPE_BYTES = 1024**2  # the most that a pipe holds


class Process:
    """A process is a child of the fork server.

    One pipe carries all its output. A socket carries signals to it, and its exit code back.
    """

    def __init__(
        self, channel: socket.socket, pipe: int, outputs: Path, fork_server: subprocess.Popen[bytes]
    ) -> None:
        self._fork_server = fork_server
        self._channel = channel
        self._pipe = pipe
        self._outputs = outputs
        self._capture = OutputCapture(outputs)
        self._loop = asyncio.get_running_loop()
        self.exit_code: asyncio.Future[int] = self._loop.create_future()
        os.set_blocking(pipe, False)
        self._loop.add_reader(pipe, self._read_output)
        self._loop.add_reader(channel, self._read_exit_code)

    def take_output(self, limit: int) -> str:
        """Return what was written since the last call, clipped to about `limit` characters."""
        self._read_output()
        capture = self._capture
        self._capture = OutputCapture(self._outputs)
        return capture.finish(limit)

    def peek(self) -> str:
        """Return the end of the output so far, without consuming it."""
        return self._capture.end()

    def send_signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ConnectionError):  # it has ended already
            self._channel.send(bytes([number]))

    def close(self) -> None:
        """Close the connection to the process, which the fork server then kills."""
        self._loop.remove_reader(self._pipe)
        self._loop.remove_reader(self._channel)
        os.close(self._pipe)
        self._channel.close()
        self._capture.finish(_PIPE_BYTES)
        if not self.exit_code.done():
            self.exit_code.set_result(-signal.SIGKILL)

    def _read_output(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._pipe, _PIPE_BYTES):
                self._capture.write(data)
            else:
                self._loop.remove_reader(self._pipe)

    def _read_exit_code(self) -> None:
        self._loop.remove_reader(self._channel)
        try:
            self.exit_code.set_result(int(self._channel.recv(16)))
        except (ConnectionError, ValueError):  # the fork server itself has gone
            self._fork_server.terminate()
            self._fork_server.wait()  # so that the next spawn sees that
            self.exit_code.set_result(-signal.SIGHUP)
