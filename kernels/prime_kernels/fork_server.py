"""This module is the host's end of the fork server, whose own code is in inside/fork_server.py.

That process lives in the sandbox, if there is one. It ends all that it started as soon as the
host's socket closes, however the host ended.
"""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from prime_kernels.errors import KernelError
from prime_kernels.output import plain
from prime_kernels.process import Process

START_SECONDS = 60
_TAIL_BYTES = 2000


class ForkServer:
    """The fork server is a process that has ipykernel loaded, and forks kernels and commands."""

    def __init__(
        self, command: Callable[[Path], list[str]], workspace: Path, variables: Mapping[str, str]
    ) -> None:
        """Start the process. `command` takes the folder for sockets and returns its arguments."""
        # Not under TMPDIR or the scratch folder: a socket's path may have only 104 bytes.
        self.sockets = Path(tempfile.mkdtemp(prefix="prime-", dir="/tmp")).resolve()
        self._output_file = tempfile.TemporaryFile()  # noqa: SIM115
        # The fork server connects to the host, as a container inherits no descriptor.
        self._listener = socket.create_server(str(self.sockets / "host"), family=socket.AF_UNIX)
        self._listener.setblocking(False)
        self._control: socket.socket | None = None
        try:
            self.process = subprocess.Popen(
                command(self.sockets),
                cwd=workspace,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=self._output_file,
                stderr=self._output_file,
                start_new_session=True,  # the terminal's Ctrl+C is for the host to handle
            )
        except (OSError, KernelError) as error:
            self._release()
            raise KernelError(f"The kernel could not be started: {error}") from error

    def _output_tail(self) -> str:
        """Return the end of what the process printed, which explains a failure to start."""
        self._output_file.seek(0)
        return plain(self._output_file.read()[-_TAIL_BYTES:].decode(errors="replace"))

    async def spawn(self, request: dict[str, Any], outputs: Path) -> Process:
        """Fork a kernel or a command. Its long outputs are saved in the folder `outputs`."""
        control = await self._connected()
        channel, child_channel = socket.socketpair()
        pipe, write_end = os.pipe()
        with contextlib.suppress(ConnectionError):  # the Process reports a dead fork server
            socket.send_fds(control, [b"+"], [child_channel.fileno(), write_end])
            channel.sendall(json.dumps(request).encode() + b"\n")
        child_channel.close()
        os.close(write_end)
        return Process(channel, pipe, outputs, self.process)

    async def close(self) -> None:
        self._listener.close()
        if self._control:
            self._control.close()
        try:
            await asyncio.to_thread(self.process.wait, 5)
        except subprocess.TimeoutExpired:
            self.process.terminate()  # first, so that a supervisor ends all that is left
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self.process.wait, 1)
            self.process.kill()
        self._release()

    async def _connected(self) -> socket.socket:
        deadline = asyncio.get_running_loop().time() + START_SECONDS
        while not self._control:
            try:
                self._control = self._listener.accept()[0]
                self._control.setblocking(True)
                self._listener.close()
            except BlockingIOError:
                if self.process.poll() is not None or asyncio.get_running_loop().time() > deadline:
                    raise KernelError(self.failure()) from None
                await asyncio.sleep(0.005)
        return self._control

    def failure(self, printed: str = "") -> str:
        """Return the message for a kernel that did not start, with what was printed."""
        return (
            "The kernel did not start. Repair the project's environment, or name another "
            f"with the `venv` setting.\n{printed or self._output_tail()}"
        )

    def _release(self) -> None:
        self._listener.close()
        self._output_file.close()
        shutil.rmtree(self.sockets, ignore_errors=True)
