"""This module is the host's end of a remote server. If the connection is lost, its kernels die."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prime_kernels.errors import CallFailed, KernelError
from prime_kernels.kernel import CellResult, HostCall
from prime_kernels.launcher import CommandResult
from prime_kernels.remote.rpc import ConnectionLost, RpcChannel

if TYPE_CHECKING:
    from prime_kernels.remote.gateway import KernelGateway

_STOP_SECONDS = 10  # how long an interrupted cell, or a session that ends, is waited for


@dataclass(frozen=True)
class RemoteAddress:
    """An address says how to reach a gateway, and which kernel spec and folder to use there."""

    name: str
    url: str
    token: str | None
    kernel: str | None
    workspace: str


@dataclass(frozen=True)
class RemoteRules:
    """These rules describe the sandbox on the remote machine."""

    confined: bool
    network: bool
    read_only: bool
    memory: int | None
    processes: int | None
    hidden: tuple[str, ...]
    readable: tuple[str, ...]
    writable: tuple[str, ...]
    passed: tuple[str, ...]


class RemoteProvider:
    """The remote provider runs kernels and commands behind a gateway, connecting on first use."""

    def __init__(
        self,
        address: RemoteAddress,
        session: str,
        rules: RemoteRules,
        notify: Callable[[str], None],
    ) -> None:
        self._address = address
        self._session = session
        self._notify = notify
        self.rules = rules
        self._scratch = Path()
        self.kernels: dict[str, RemoteKernel] = {}
        self._gateway: KernelGateway | None = None
        self._applied_rules: RemoteRules | None = None
        self._connecting = asyncio.Lock()

    @property
    def is_up(self) -> bool:
        return bool(self._gateway and not self._gateway.rpc.lost)

    def kernel(
        self, host_calls: Mapping[str, HostCall], name: str, cwd: Path, helpers: Sequence[str]
    ) -> "RemoteKernel":
        self.kernels[name] = RemoteKernel(self, host_calls, name, cwd=cwd, helpers=helpers)
        return self.kernels[name]

    async def scratch(self) -> Path:
        await self.connection()
        return self._scratch

    async def run(self, command: str, timeout: float, limit: int) -> CommandResult:
        rpc = await self.connection()
        return CommandResult(*await rpc.call("run", command, timeout, limit))

    async def piece(self, path: str, offset: int) -> str | None:
        rpc = await self.connection()
        found: str | None = await rpc.call("piece", path, offset)
        return found

    async def dismiss(self) -> None:
        """End every process that was started under earlier rules."""
        if self.is_up:
            for kernel in self.kernels.values():
                kernel.dismissed = kernel.outdated
            with contextlib.suppress(ConnectionLost):
                rpc = await self.connection()
                await rpc.call("dismiss")

    async def close(self) -> None:
        if gateway := self._gateway:
            self._gateway = None
            self._applied_rules = None
            with contextlib.suppress(KernelError, TimeoutError):  # then it stops by itself
                await asyncio.wait_for(gateway.rpc.call("end"), _STOP_SECONDS)
            await gateway.close()

    async def connection(self) -> RpcChannel:
        """Return the channel to the server, after connecting and applying the rules if needed."""
        async with self._connecting:
            if not self.is_up:
                await self._connect()
            assert self._gateway
            if (rules := self.rules) != self._applied_rules:
                try:
                    await self._gateway.rpc.call("confine", asdict(rules))
                except KernelError:
                    await self.close()  # or jobs would go on under the old rules
                    raise
                self._applied_rules = rules
            return self._gateway.rpc

    async def _connect(self) -> None:
        from prime_kernels.remote.gateway import KernelGateway

        await self.close()
        address = self._address
        rules = self.rules
        served: dict[str, HostCall] = {
            "host_call": self._host_call,
            "printed": self._printed,
            "notice": self._notice,
        }
        gateway = KernelGateway(address.url, address.token, served)
        try:
            await gateway.open(address.kernel)
            scratch = await gateway.rpc.call(
                "begin", self._session, address.workspace, asdict(rules)
            )
        except BaseException as error:
            await gateway.close()
            if not isinstance(error, KernelError):
                raise
            remedy = (
                f"Check the gateway, and its url, token_env and kernel in remotes.{address.name}."
            )
            raise KernelError(
                f"No kernel could be had on {address.name}: {error}. {remedy}"
            ) from error
        self._gateway = gateway
        self._applied_rules = rules
        self._scratch = Path(scratch)

    async def _host_call(self, kernel: str, name: str, *arguments: Any) -> Any:
        return await self.kernels[kernel].host_calls[name](*arguments)

    async def _printed(self, kernel: str, text: str) -> None:
        self.kernels[kernel].watch(text)

    async def _notice(self, text: str) -> None:
        self._notify(f"On {self._address.name}: {text}")


class RemoteKernel:
    """A remote kernel forwards the methods of `Kernel` to a kernel of the remote server."""

    def __init__(
        self,
        provider: RemoteProvider,
        host_calls: Mapping[str, HostCall],
        name: str,
        *,
        cwd: Path,
        helpers: Sequence[str],
    ) -> None:
        self._provider = provider
        self.host_calls = host_calls
        self._name = name
        self._cwd = str(cwd)
        self._helpers = list(helpers)
        self._rpc: RpcChannel | None = None  # the channel on which it was started
        self._rules = provider.rules
        self._interrupted = False
        self.dismissed = False
        self._cell_timeout: asyncio.Timeout | None = None  # an interrupt gives it a deadline
        self.watch: Callable[[str], None] = lambda _: None

    @property
    def started(self) -> bool:
        return bool(self._rpc and not self._rpc.lost)

    @property
    def outdated(self) -> bool:
        return self.started and (self.dismissed or self._rules != self._provider.rules)

    async def call(
        self, name: str, *arguments: Any, beside_cells: bool = False, timeout: float = math.inf
    ) -> Any:
        rpc = await self._start()
        options = {"beside_cells": beside_cells, "timeout": timeout}
        try:
            return await rpc.call("call", self._name, [name, *arguments], options)
        except ConnectionLost as error:
            raise CallFailed(str(error)) from error

    async def execute(
        self, code: str, timeout: float, limit: int, watch: Callable[[str], None]
    ) -> CellResult:
        self._interrupted = False
        self.watch = watch
        rpc = await self._start()
        if self._interrupted:
            return CellResult("", "interrupted")
        try:
            async with asyncio.timeout(None) as self._cell_timeout:
                result = CellResult(*await rpc.call("execute", self._name, code, timeout, limit))
        except (ConnectionLost, TimeoutError):
            rpc.close("its gateway did not answer")
            result = CellResult("", "died", death=rpc.lost)
        finally:
            self._cell_timeout = None
        if result.death:
            self.close()
        return result

    def interrupt(self) -> None:
        if self._cell_timeout and not self._interrupted:
            self._cell_timeout.reschedule(asyncio.get_running_loop().time() + _STOP_SECONDS)
        self._interrupted = True
        if self._rpc:
            self._rpc.notify("interrupt", self._name)

    def close(self) -> None:
        if self._rpc:
            self._rpc.notify("close", self._name)
        self._rpc = None
        self.dismissed = False

    async def _start(self) -> RpcChannel:
        if not self.started:
            rpc = await self._provider.connection()
            rpc.notify("add", self._name, list(self.host_calls), self._cwd, self._helpers)
            self._rpc = rpc
            self._rules = self._provider.rules
            self.dismissed = False
        assert self._rpc
        return self._rpc
