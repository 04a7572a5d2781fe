"""A web app in a launcher's sandbox, which the host reaches through a socket file."""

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
    def __init__(self, launcher: Launcher) -> None:
        """It takes the launcher over."""
        self._launcher = launcher
        self._process: Process | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="prime-app-", dir="/tmp")
        self.socket = Path(self._folder.name, "app")

    @property
    def has_ended(self) -> bool:
        return not self._process or self._process.exit_code.done()

    async def start(self, command: str, port: int) -> None:
        fork_server = self._launcher.fork_server()
        theirs = fork_server.sockets / "app"
        words = shlex.join(["python", "-I", str(_BRIDGE), str(theirs), str(port), command])
        self._process = await fork_server.spawn({"command": words}, self._launcher.outputs)
        deadline = asyncio.get_running_loop().time() + START_SECONDS
        while not os.path.lexists(theirs):
            if self.has_ended or asyncio.get_running_loop().time() > deadline:
                output = self._process.take_output(2000)
                raise KernelError(f"The app did not listen on port {port}. It printed:\n{output}")
            await asyncio.sleep(0.05)
        # Under a name that the app cannot point at one of the host's own sockets.
        os.link(theirs, self.socket, follow_symlinks=False)
        if self.socket.is_symlink() or not self.socket.is_socket():
            raise KernelError("The app has replaced its socket.")

    async def close(self) -> None:
        if self._process:
            self._process.close()
        await self._launcher.close()
        self._folder.cleanup()
