"""This module runs in the gateway's kernel, and keeps a launcher and each agent's kernel."""

import asyncio
import dataclasses
import functools
import time
from pathlib import Path
from typing import Any

from prime_kernels.environment import prepare_environment
from prime_kernels.errors import KernelError
from prime_kernels.kernel import HostCall, Kernel
from prime_kernels.launcher import Launcher, LaunchOptions
from prime_kernels.providers import LocalProvider
from prime_kernels.remote.rpc import RpcChannel
from prime_kernels.sandbox.backends import find_backend
from prime_kernels.sandbox.policy import Sandbox

HOST_TIMEOUT_SECONDS = 60  # with no message from the host, before its processes are ended


def accept(comm: Any, _message: Any) -> None:
    """Serve a comm that the host has opened. The code that `gateway` sends registers this."""
    comm.on_msg(RemoteServer(comm).on_message)


class RemoteServer:
    """The remote server answers the calls of a `RemoteProvider` and of its kernels.

    The host calls its methods by name. `close` ends one kernel, and `end` ends them all.
    """

    def __init__(self, comm: Any) -> None:
        served: list[HostCall] = [
            self.begin,
            self.confine,
            self.dismiss,
            self.run,
            self.piece,
            self.add,
            self.execute,
            self.call,
            self.interrupt,
            self.close,
            self.end,
            self.heartbeat,
        ]
        self._rpc = RpcChannel(
            lambda piece: comm.send({"piece": piece}), {each.__name__: each for each in served}
        )
        self._kernels: dict[str, Kernel] = {}
        self._last_message_at = time.monotonic()

    def on_message(self, message: Any) -> None:
        self._last_message_at = time.monotonic()
        self._rpc.receive(message["content"]["data"]["piece"])

    async def begin(self, session: str, workspace: str, rules: dict[str, Any]) -> str:
        """Start a launcher for the session, and return its scratch folder."""
        self._workspace = Path(workspace)
        folder = Path.home() / ".cache" / "prime-remote" / session
        self._workspace.mkdir(parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        notify_once = functools.cache(self._notify)
        environment = await prepare_environment(None, folder / "venv", folder, print)
        self._launcher = Launcher(
            environment, self._workspace, folder, self._launch_options(rules), notify_once
        )
        self._provider = LocalProvider(self._launcher)
        self._watchdog = asyncio.create_task(self._end_when_host_is_silent())
        return str(self._launcher.scratch)

    async def confine(self, rules: dict[str, Any]) -> None:
        self._launcher.confine(self._launch_options(rules))

    async def dismiss(self) -> None:
        await self._launcher.dismiss()

    async def run(self, command: str, timeout: float, limit: int) -> tuple[Any, ...]:
        return dataclasses.astuple(await self._provider.run(command, timeout, limit))

    async def piece(self, path: str, offset: int) -> str | None:
        return await self._provider.piece(path, offset)

    async def add(self, name: str, host_calls: list[str], cwd: str, helpers: list[str]) -> None:
        """Create or replace a kernel, whose host calls are forwarded to the host."""
        await self.close(name)
        forwarded = {
            each: functools.partial(self._rpc.call, "host_call", name, each) for each in host_calls
        }
        self._kernels[name] = self._provider.kernel(forwarded, name, Path(cwd), helpers)

    async def execute(self, name: str, code: str, timeout: float, limit: int) -> tuple[Any, ...]:
        def watch(printed: str) -> None:
            self._rpc.notify("printed", name, printed)

        result = await self._kernels[name].execute(code, timeout, limit, watch)
        return dataclasses.astuple(result)

    async def call(self, name: str, call: list[Any], options: dict[str, Any]) -> Any:
        return await self._kernels[name].call(*call, **options)

    async def interrupt(self, name: str) -> None:
        self._kernels[name].interrupt()

    async def close(self, name: str) -> None:
        if kernel := self._kernels.pop(name, None):
            kernel.close()

    async def heartbeat(self) -> None:
        """Do nothing, as the call and its answer show each end that the other is alive."""

    async def end(self) -> None:
        for name in list(self._kernels):
            await self.close(name)
        await self._launcher.close()

    async def _end_when_host_is_silent(self) -> None:
        while (left := self._last_message_at + HOST_TIMEOUT_SECONDS - time.monotonic()) > 0:
            await asyncio.sleep(left)
        self._rpc.close("The host has gone.")
        await self.end()

    def _notify(self, text: str) -> None:
        self._rpc.notify("notice", text)

    def _launch_options(self, rules: dict[str, Any]) -> LaunchOptions:
        if not rules["confined"]:
            return LaunchOptions(passed=rules["passed"])
        try:
            backend = find_backend("auto", self._workspace)
        except KernelError as error:
            remedy = "Or use --sandbox off"
            raise KernelError(f"The sandbox cannot start there. {error} {remedy}") from error
        paths: dict[str, Any] = {
            kind: tuple(
                (self._workspace / Path(each).expanduser()).resolve() for each in rules[kind]
            )
            for kind in ("hidden", "readable", "writable")
        }
        if missing := [
            path for path in (*paths["readable"], *paths["writable"]) if not path.exists()
        ]:
            raise KernelError(f"{missing[0]} is allowed, and does not exist there")
        limits = {name: rules[name] for name in ("network", "read_only", "memory", "processes")}
        return LaunchOptions(Sandbox(backend, **limits | paths), rules["passed"])
