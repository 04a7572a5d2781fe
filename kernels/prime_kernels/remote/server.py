"""What runs in the gateway's kernel: a launcher, with a kernel for each agent."""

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

PATIENCE_SECONDS = 60  # without a word from the host, before all that it started is ended


def accept(comm: Any, _message: Any) -> None:
    comm.on_msg(RemoteServer(comm).on_event)


class RemoteServer:
    def __init__(self, comm: Any) -> None:
        served: list[HostCall] = [self.begin, self.confine, self.dismiss, self.run, self.piece]
        served += [self.add, self.execute, self.call, self.interrupt, self.close, self.end]
        served += [self.beat]
        self._wire = RpcChannel(
            lambda piece: comm.send({"piece": piece}), {each.__name__: each for each in served}
        )
        self._kernels: dict[str, Kernel] = {}
        self._heard = time.monotonic()

    def on_event(self, message: Any) -> None:
        self._heard = time.monotonic()
        self._wire.receive(message["content"]["data"]["piece"])

    async def begin(self, session: str, workspace: str, rules: dict[str, Any]) -> str:
        self._workspace, folder = Path(workspace), Path.home() / ".cache" / "prime-remote" / session
        self._workspace.mkdir(parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tell = functools.cache(self._notify)
        environment = await prepare_environment(None, folder / "venv", folder, print)
        self._launcher = Launcher(environment, self._workspace, folder, self._terms(rules), tell)
        self._provider = LocalProvider(self._launcher)
        self._watcher = asyncio.create_task(self._watch())
        return str(self._launcher.scratch)

    async def confine(self, rules: dict[str, Any]) -> None:
        self._launcher.confine(self._terms(rules))

    async def dismiss(self) -> None:
        await self._launcher.dismiss()

    async def run(self, command: str, timeout: float, limit: int) -> tuple[Any, ...]:
        return dataclasses.astuple(await self._provider.run(command, timeout, limit))

    async def piece(self, path: str, offset: int) -> str | None:
        return await self._provider.piece(path, offset)

    async def add(self, name: str, host_calls: list[str], cwd: str, helpers: list[str]) -> None:
        await self.close(name)
        own = {each: functools.partial(self._wire.call, "host_call", name, each) for each in host_calls}
        self._kernels[name] = self._provider.kernel(own, name, Path(cwd), helpers)

    async def execute(self, name: str, code: str, timeout: float, limit: int) -> tuple[Any, ...]:
        def watch(printed: str) -> None:
            self._wire.tell("printed", name, printed)

        result = await self._kernels[name].execute(code, timeout, limit, watch)
        return dataclasses.astuple(result)

    async def call(self, name: str, call: list[Any], options: dict[str, Any]) -> Any:
        return await self._kernels[name].call(*call, **options)

    async def interrupt(self, name: str) -> None:
        self._kernels[name].interrupt()

    async def close(self, name: str) -> None:
        if kernel := self._kernels.pop(name, None):
            kernel.close()

    async def beat(self) -> None:
        pass

    async def end(self) -> None:
        for name in list(self._kernels):
            await self.close(name)
        await self._launcher.close()

    async def _watch(self) -> None:
        while (left := self._heard + PATIENCE_SECONDS - time.monotonic()) > 0:
            await asyncio.sleep(left)
        self._wire.close("The host has gone.")
        await self.end()

    def _notify(self, text: str) -> None:
        self._wire.tell("notice", text)

    def _terms(self, rules: dict[str, Any]) -> LaunchOptions:
        if not rules["confined"]:
            return LaunchOptions(passed=rules["passed"])
        try:
            backend = find_backend("auto", self._workspace)
        except KernelError as error:
            remedy = "Or use --sandbox off"
            raise KernelError(f"The sandbox cannot start there. {error} {remedy}") from error
        places: dict[str, Any] = {
            kind: tuple(
                (self._workspace / Path(each).expanduser()).resolve() for each in rules[kind]
            )
            for kind in ("hidden", "readable", "writable")
        }
        if missing := [x for x in (*places["readable"], *places["writable"]) if not x.exists()]:
            raise KernelError(f"{missing[0]} is allowed, and does not exist there")
        limits = {name: rules[name] for name in ("network", "read_only", "memory", "processes")}
        return LaunchOptions(Sandbox(backend, **limits | places), rules["passed"])
