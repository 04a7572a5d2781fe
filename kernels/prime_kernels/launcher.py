"""The one way to start a kernel or a command: ask a warm template process to fork.

The template (inside/template.py) lives in the sandbox, if there is one. It ends all that it
started as soon as the host's socket closes, however the host went.
"""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prime_kernels.environment import Environment, repository_of
from prime_kernels.errors import KernelError
from prime_kernels.output import Capture, plain
from prime_kernels.sandbox import Sandbox

_PACKAGE = Path(__file__).parent
_PIPE_BYTES = 1024**2  # the most that a pipe holds


@dataclass(frozen=True)
class CommandResult:
    output: str
    exit_code: int | None  # None if it ran out of time


class Process:
    """A child of the template: one pipe for all its output, and a socket for its fate."""

    def __init__(
        self, channel: socket.socket, pipe: int, outputs: Path, template: subprocess.Popen[bytes]
    ) -> None:
        self._template = template
        self._channel, self._pipe, self._outputs = channel, pipe, outputs
        self._capture = Capture(outputs)
        self._loop = asyncio.get_running_loop()
        self.exit_code: asyncio.Future[int] = self._loop.create_future()
        os.set_blocking(pipe, False)
        self._loop.add_reader(pipe, self._read_output)
        self._loop.add_reader(channel, self._read_exit_code)

    def take_output(self, limit: int) -> str:
        """All that was written since the last call."""
        self._read_output()
        capture, self._capture = self._capture, Capture(self._outputs)
        return capture.finish(limit)

    def peek(self) -> str:
        return self._capture.end()

    def send_signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ConnectionError):  # it has ended already
            self._channel.send(bytes([number]))

    def close(self) -> None:
        """Let go of the process, which the template then kills."""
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
        except (ConnectionError, ValueError):  # the template itself has gone
            self._template.kill()
            self._template.wait()  # so that the next spawn sees that
            self.exit_code.set_result(-signal.SIGHUP)


class Launcher:
    def __init__(
        self,
        environment: Environment,
        *,
        workspace: Path,
        scratch: Path,
        outputs: Path,
        inputs: Path | None = None,
        sandbox: Sandbox | None = None,
        passed: Collection[str] = (),
        secret: Collection[str] = (),
    ) -> None:
        """Cells may write `scratch`, and read `inputs` and the long outputs kept in `outputs`.

        They see no variable that is named as keys are, or in `secret`, unless it is `passed`.
        """
        self.workspace, self.scratch, self._outputs = workspace, scratch, outputs
        shown = [outputs, *([inputs] if inputs else [])]
        for folder in (scratch, *shown):
            folder.mkdir(parents=True, exist_ok=True)
        # Not under TMPDIR or the scratch folder: a socket's path may have only 104 bytes.
        self.sockets = Path(tempfile.mkdtemp(prefix="prime-", dir="/tmp"))
        self._variables = environment.variables(passed, secret) | {
            "PRIME_SCRATCH": str(scratch),
            "IPYTHONDIR": str(scratch),  # the user's startup files are no part of the task
        }
        self._command = [str(environment.python), str(_PACKAGE / "inside" / "boot.py")]
        self._command += [str(environment.lent or ""), "template", str(self.sockets)]
        try:
            if sandbox:
                self._variables["TMPDIR"] = "/tmp"
                readable = [*environment.folders(), _PACKAGE, repository_of(workspace), *shown]
                if environment.prefix.is_relative_to(workspace) or not environment.lent:
                    readable.remove(environment.prefix)  # so that `pip install` can write it
                self._command[:0] = sandbox.command(readable, [workspace, scratch, self.sockets])
            self._start_template()
        except BaseException:
            shutil.rmtree(self.sockets)
            raise

    def _start_template(self) -> None:
        self.sockets.mkdir(mode=0o700, exist_ok=True)
        self._control, theirs = socket.socketpair()
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            try:
                self._template = subprocess.Popen(
                    self._command,
                    cwd=self.workspace,
                    env=self._variables,
                    stdin=theirs.fileno(),
                    stdout=self._complaints,
                    stderr=self._complaints,
                    start_new_session=True,  # the terminal's Ctrl+C is for the host to handle
                )
            except OSError as error:
                raise KernelError(f"The kernel could not be started: {error}") from error

    def complaints(self) -> str:
        """The end of what the template printed, which explains a failure to start."""
        self._complaints.seek(0)
        return plain(self._complaints.read()[-2000:].decode(errors="replace"))

    def spawn(self, request: dict[str, Any]) -> Process:
        if self._template.poll() is not None:  # a cell may have killed it
            self._control.close()
            self._complaints.close()
            self._start_template()
        channel, theirs = socket.socketpair()
        pipe, write_end = os.pipe()
        with contextlib.suppress(ConnectionError):  # the Process reports a dead template
            socket.send_fds(self._control, [b"+"], [theirs.fileno(), write_end])
            channel.sendall(json.dumps(request).encode() + b"\n")
        theirs.close()
        os.close(write_end)
        return Process(channel, pipe, self._outputs, self._template)

    async def run(self, command: str, timeout: float, limit: int) -> CommandResult:
        """Run a shell command in the workspace, as confined as a cell."""
        with contextlib.closing(self.spawn({"command": command})) as process:
            ended, _ = await asyncio.wait([process.exit_code], timeout=timeout)
            exit_code = process.exit_code.result() if ended else None
            return CommandResult(process.take_output(limit), exit_code)

    async def close(self) -> None:
        self._control.close()
        try:
            await asyncio.to_thread(self._template.wait, 5)
        except subprocess.TimeoutExpired:
            self._template.kill()
        self._complaints.close()
        shutil.rmtree(self.sockets, ignore_errors=True)
