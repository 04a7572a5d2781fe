"""This module runs a published web app in a sandbox."""

import asyncio
import os
import shlex
import tempfile
from pathlib import Path

from prime_kernels.errors import KernelError
from prime_kernels.launcher import Launcher
from prime_kernels.process import Process

START_SECONDS = 60
_BRIDGE = Path(__file__).parent / "inside" / "bridge.py"


class WebApp:
    """A web app runs in a launcher's sandbox, and the host reaches it through a socket file."""

    def __init__(self, launcher: Launcher) -> None:
        """Take ownership of the launcher, which `close` closes."""
        self._launcher = launcher
        self._process: Process | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="prime-app-", dir="/tmp")
        self.socket = Path(self._folder.name, "app")

    @property
    def has_ended(self) -> bool:
        return not self._process or self._process.exit_code.done()

    async def start(self, command: str, port: int) -> None:
        """Run the command, and wait until it listens on the port."""
        fork_server = self._launcher.fork_server()
        app_socket = fork_server.sockets / "app"
        bridge_command = shlex.join(
            ["python", "-I", str(_BRIDGE), str(app_socket), str(port), command]
        )
        self._process = await fork_server.spawn({"command": bridge_command}, self._launcher.outputs)
        deadline = asyncio.get_running_loop().time() + START_SECONDS
        while not os.path.lexists(app_socket):
            if self.has_ended or asyncio.get_running_loop().time() > deadline:
                output = self._process.take_output(2000)
                raise KernelError(f"The app did not listen on port {port}. It printed:\n{output}")
            await asyncio.sleep(0.05)
        # Link it under a name that the app cannot redirect to one of the host's own sockets.
        os.link(app_socket, self.socket, follow_symlinks=False)
        if self.socket.is_symlink() or not self.socket.is_socket():
            raise KernelError("The app has replaced its socket.")

    async def close(self) -> None:
        if self._process:
            self._process.close()
        await self._launcher.close()
        self._folder.cleanup()
