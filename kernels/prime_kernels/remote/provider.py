"""The host's view of an outpost. A lost connection is the death of its kernels."""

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

_LEAVING_SECONDS = 10  # for a cell that is stopped, or a session that ends


@dataclass(frozen=True)
class RemoteAddress:
    name: str
    url: str
    token: str | None
    kernel: str | None
    workspace: str


@dataclass(frozen=True)
class RemoteRules:
    """Of the sandbox there."""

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
    def __init__(
        self, place: RemoteAddress, session: str, rules: RemoteRules, tell: Callable[[str], None]
    ) -> None:
        self._place, self._session, self._tell = place, session, tell
        self.rules, self._scratch = rules, Path()
        self.kernels: dict[str, RemoteKernel] = {}
        self._gateway: KernelGateway | None = None
        self._applied: RemoteRules | None = None
        self._connecting = asyncio.Lock()

    @property
    def is_up(self) -> bool:
        return bool(self._gateway and not self._gateway.wire.lost)

    def kernel(
        self, host_calls: Mapping[str, HostCall], name: str, cwd: Path, helpers: Sequence[str]
    ) -> "RemoteKernel":
        self.kernels[name] = RemoteKernel(self, host_calls, name, [str(cwd), list(helpers)])
        return self.kernels[name]

    async def scratch(self) -> Path:
        await self.wire()
        return self._scratch

    async def run(self, command: str, timeout: float, limit: int) -> CommandResult:
        return CommandResult(*await (await self.wire()).call("run", command, timeout, limit))

    async def piece(self, path: str, offset: int) -> str | None:
        found: str | None = await (await self.wire()).call("piece", path, offset)
        return found

    async def dismiss(self) -> None:
        """End all that was started under earlier rules."""
        if self.is_up:
            for kernel in self.kernels.values():
                kernel.dismissed = kernel.outdated
            with contextlib.suppress(ConnectionLost):
                await (await self.wire()).call("dismiss")

    async def close(self) -> None:
        if gateway := self._gateway:
            self._gateway = self._applied = None
            with contextlib.suppress(KernelError, TimeoutError):  # then it stops by itself
                await asyncio.wait_for(gateway.wire.call("end"), _LEAVING_SECONDS)
            await gateway.close()

    async def wire(self) -> RpcChannel:
        """Connected, and with the rules in force."""
        async with self._connecting:
            if not self.is_up:
                await self._connect()
            assert self._gateway
            if (rules := self.rules) != self._applied:
                try:
                    await self._gateway.wire.call("confine", asdict(rules))
                except KernelError:
                    await self.close()  # or jobs would go on under the old rules
                    raise
                self._applied = rules
            return self._gateway.wire

    async def _connect(self) -> None:
        from prime_kernels.remote.gateway import KernelGateway

        await self.close()
        place, rules = self._place, self.rules
        served: list[HostCall] = [self._host_call, self._printed, self._notice]
        gateway = KernelGateway(
            place.url, place.token, {each.__name__[1:]: each for each in served}
        )
        try:
            await gateway.open(place.kernel)
            began = await gateway.wire.call("begin", self._session, place.workspace, asdict(rules))
        except BaseException as error:
            await gateway.close()
            if not isinstance(error, KernelError):
                raise
            remedy = (
                f"Check the gateway, and its url, token_env and kernel in remotes.{place.name}."
            )
            raise KernelError(
                f"No kernel could be had on {place.name}: {error}. {remedy}"
            ) from error
        self._gateway, self._applied, self._scratch = gateway, rules, Path(began)

    async def _host_call(self, kernel: str, name: str, *arguments: Any) -> Any:
        return await self.kernels[kernel].host_calls[name](*arguments)

    async def _printed(self, kernel: str, text: str) -> None:
        self.kernels[kernel].watch(text)

    async def _notice(self, text: str) -> None:
        self._tell(f"On {self._place.name}: {text}")


class RemoteKernel:
    def __init__(
        self,
        provider: RemoteProvider,
        host_calls: Mapping[str, HostCall],
        name: str,
        details: list[Any],
    ) -> None:
        self._provider, self.host_calls, self._name, self._details = (
            provider,
            host_calls,
            name,
            details,
        )
        self._wire: RpcChannel | None = None  # on which it was started
        self._rules, self._interrupted, self.dismissed = provider.rules, False, False
        self._patience: asyncio.Timeout | None = None  # with the running cell
        self.watch: Callable[[str], None] = lambda _: None

    @property
    def started(self) -> bool:
        return bool(self._wire and not self._wire.lost)

    @property
    def outdated(self) -> bool:
        return self.started and (self.dismissed or self._rules != self._provider.rules)

    async def call(
        self, name: str, *arguments: Any, beside_cells: bool = False, timeout: float = math.inf
    ) -> Any:
        wire, options = await self._start(), {"beside_cells": beside_cells, "timeout": timeout}
        try:
            return await wire.call("call", self._name, [name, *arguments], options)
        except ConnectionLost as error:
            raise CallFailed(str(error)) from error

    async def execute(
        self, code: str, timeout: float, limit: int, watch: Callable[[str], None]
    ) -> CellResult:
        self._interrupted, self.watch = False, watch
        wire = await self._start()
        if self._interrupted:
            return CellResult("", "interrupted")
        try:
            async with asyncio.timeout(None) as self._patience:
                result = CellResult(*await wire.call("execute", self._name, code, timeout, limit))
        except (ConnectionLost, TimeoutError):
            wire.close("its gateway did not answer")
            result = CellResult("", "died", death=wire.lost)
        finally:
            self._patience = None
        if result.death:
            self.close()
        return result

    def interrupt(self) -> None:
        if self._patience and not self._interrupted:
            self._patience.reschedule(asyncio.get_running_loop().time() + _LEAVING_SECONDS)
        self._interrupted = True
        if self._wire:
            self._wire.tell("interrupt", self._name)

    def close(self) -> None:
        if self._wire:
            self._wire.tell("close", self._name)
        self._wire, self.dismissed = None, False

    async def _start(self) -> RpcChannel:
        if not self.started:
            wire = await self._provider.wire()
            wire.tell("add", self._name, list(self.host_calls), *self._details)
            self._wire, self._rules, self.dismissed = wire, self._provider.rules, False
        assert self._wire
        return self._wire
