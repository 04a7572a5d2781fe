"""The host's end of a warm process that forks kernels and commands (inside/fork_server.py).

That process lives in the sandbox, if there is one. It ends all that it started as soon as the
host's socket closes, however the host went.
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


class ForkServer:
    def __init__(
        self, command: Callable[[Path], list[str]], workspace: Path, variables: Mapping[str, str]
    ) -> None:
        """`command` is given the folder for sockets."""
        # Not under TMPDIR or the scratch folder: a socket's path may have only 104 bytes.
        self.sockets = Path(tempfile.mkdtemp(prefix="prime-", dir="/tmp")).resolve()
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        # It calls us, as a container inherits no descriptor.
        self._door = socket.create_server(str(self.sockets / "host"), family=socket.AF_UNIX)
        self._door.setblocking(False)
        self._control: socket.socket | None = None
        try:
            self.process = subprocess.Popen(
                command(self.sockets),
                cwd=workspace,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=self._complaints,
                stderr=self._complaints,
                start_new_session=True,  # the terminal's Ctrl+C is for the host to handle
            )
        except (OSError, KernelError) as error:
            self._release()
            raise KernelError(f"The kernel could not be started: {error}") from error

    def _printed(self) -> str:
        """The end of what it printed, which explains a failure to start."""
        self._complaints.seek(0)
        return plain(self._complaints.read()[-2000:].decode(errors="replace"))

    async def spawn(self, request: dict[str, Any], outputs: Path) -> Process:
        control = await self._connected()
        channel, theirs = socket.socketpair()
        pipe, write_end = os.pipe()
        with contextlib.suppress(ConnectionError):  # the Process reports a dead template
            socket.send_fds(control, [b"+"], [theirs.fileno(), write_end])
            channel.sendall(json.dumps(request).encode() + b"\n")
        theirs.close()
        os.close(write_end)
        return Process(channel, pipe, outputs, self.process)

    async def close(self) -> None:
        self._door.close()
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
                self._control = self._door.accept()[0]
                self._control.setblocking(True)
                self._door.close()
            except BlockingIOError:
                if self.process.poll() is not None or asyncio.get_running_loop().time() > deadline:
                    raise KernelError(self.failure()) from None
                await asyncio.sleep(0.005)
        return self._control

    def failure(self, printed: str = "") -> str:
        return (
            "The kernel did not start. Repair the project's environment, or name another "
            f"with the `venv` setting.\n{printed or self._printed()}"
        )

    def _release(self) -> None:
        self._door.close()
        self._complaints.close()
        shutil.rmtree(self.sockets, ignore_errors=True)
