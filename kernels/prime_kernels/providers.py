"""Kernel providers run an agent's kernels and checks, on this machine or behind a gateway."""

import base64
import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from prime_kernels import nofollow
from prime_kernels.kernel import CellResult, HostCall, Kernel
from prime_kernels.launcher import CommandResult, Launcher

_PIECE_BYTES = 4 * 1024**2


class AnyKernel(Protocol):
    """Local and remote kernels share this interface. `Kernel` documents its methods."""

    @property
    def started(self) -> bool: ...
    @property
    def outdated(self) -> bool: ...
    @property
    def dismissed(self) -> bool: ...
    async def call(
        self, name: str, *arguments: Any, beside_cells: bool = ..., timeout: float = ...
    ) -> Any: ...
    async def execute(
        self, code: str, timeout: float, limit: int, watch: Callable[[str], None]
    ) -> CellResult: ...
    def interrupt(self) -> None: ...
    def close(self) -> None: ...


class KernelProvider(Protocol):
    """A kernel provider starts kernels and commands on one machine."""

    async def scratch(self) -> Path:
        """Return the session's scratch folder on the provider's machine."""

    def kernel(
        self, host_calls: Mapping[str, HostCall], name: str, cwd: Path, helpers: Sequence[str]
    ) -> AnyKernel: ...
    async def run(self, command: str, timeout: float, limit: int) -> CommandResult: ...
    async def piece(self, path: str, offset: int) -> str | None:
        """Return a chunk of an input or an exported value in base64, starting at `offset`.

        Return None if this provider does not have the file.
        """


class LocalProvider:
    """The local provider runs kernels and commands on this machine, through a launcher."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    async def scratch(self) -> Path:
        return self._launcher.scratch

    async def run(self, command: str, timeout: float, limit: int) -> CommandResult:
        return await self._launcher.run(command, timeout, limit)

    def kernel(
        self, host_calls: Mapping[str, HostCall], name: str, cwd: Path, helpers: Sequence[str]
    ) -> Kernel:
        return Kernel(self._launcher, host_calls, name, cwd, helpers)

    async def piece(self, path: str, offset: int) -> str | None:
        folder = self._launcher.scratch.parent
        file = Path(path)
        if file.parent in (folder / "inputs", self._launcher.scratch / "values"):
            with (
                contextlib.suppress(FileNotFoundError),
                nofollow.reader(folder, file.relative_to(folder)) as opened,
            ):
                opened.seek(offset)
                return base64.b64encode(opened.read(_PIECE_BYTES)).decode()
        return None
