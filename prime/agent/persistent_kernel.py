"""An agent's kernel, with its state saved after each cell and put back in each new kernel."""

import asyncio
import contextlib
import dataclasses
import enum
import time
from collections.abc import Callable
from typing import Any, Protocol

from prime.agent.config import AgentConfig
from prime.agent.recorder import Recorder
from prime.agent.variant_hooks import VariantHooks
from prime.core.events import Notice, Nudged, Printed, Saved
from prime.core.text import clip
from prime_kernels.errors import CallFailed
from prime_kernels.kernel import CellResult
from prime_kernels.providers import AnyKernel

_LISTED_CHARACTERS = 600
_LOAD_SECONDS = 120


class ScanDepth(enum.IntEnum):
    """How much a look at the workspace covers."""

    WRITTEN = 1  # what the session has written, where that is logged
    FILES = 2  # every file, whoever has changed it
    OBJECTS = 3  # and each of git's objects


class WorkspaceScans(Protocol):
    """The session's looks at its workspace, which record what they find."""

    workspace: str | None  # None if its files are not tracked

    def begin(self, depth: ScanDepth) -> None: ...
    async def wait(self) -> None: ...


class PersistentKernel:
    def __init__(
        self,
        kernel: AnyKernel,
        hooks: VariantHooks,
        config: AgentConfig,
        recorder: Recorder,
        scans: WorkspaceScans,
    ) -> None:
        self._kernel, self._recorder, self._scans = kernel, recorder, scans
        self._tracked = None if config.subagent else scans.workspace
        self._settings, self._render = config.settings, config.prompts.render
        self._workspace, self._hooks = str(config.workspace), hooks
        self._delivered = 0  # of the session's inputs, to this kernel
        self._cells = 0
        self._due: int | None = None  # the number of cells after which a save was asked for
        self._saving: asyncio.Task[None] | None = None
        self._complaint = self._note = ""

    async def run(
        self, code: str, limit: int, finish: Callable[[CellResult, float], None], *, shaped: bool
    ) -> CellResult:
        """`finish` gets the result and the seconds, also if this is cancelled: output is kept."""
        await self._hooks.load()
        await self.scan_workspace()
        self._cells += 1
        started, timeout = time.monotonic(), self._settings.cell_timeout
        running = asyncio.create_task(self._kernel.execute(code, timeout, limit, self._show))
        output = None
        try:
            await asyncio.wait([running])
            if shaped and self._kernel.started:
                output = await self._hooks.call("observe", code, running.result().output)
        finally:
            self._kernel.interrupt()
            result = await running
            if output is not None:
                result = dataclasses.replace(result, output=clip(output, limit))
            finish(result, round(time.monotonic() - started, 3))
            self.save()
        return result

    async def prepare(self) -> None:
        """Bring the variables back if the kernel is new, and set those that are inputs."""
        state = self._recorder.state
        if self._kernel.outdated:
            await self._leave_kernel()
        if not self._kernel.started and (state.snapshot or state.unsaved):
            await self.wait_for_save()
            self._delivered = 0
            self._recorder.record(Nudged(await self._restore()))
            self.save()
        if note := self._note:
            self._note = ""
            self._recorder.record(Nudged(note))
        while self._delivered < len(state.inputs):
            name, _ = given = state.inputs[self._delivered]
            try:
                await self._call("deliver", [given])
            except CallFailed as error:
                self._recorder.record(Nudged(self._render("input_lost", name=name, error=error)))
            self._delivered += 1

    async def follow_sandbox(self) -> None:
        """For a change that came while the model replied. A note now would part call and result."""
        lost = self._recorder.state.snapshot and not self._kernel.started  # to a hook
        if self._kernel.outdated or lost:
            await self._leave_kernel()
            self._note = await self._restore()

    async def _leave_kernel(self) -> None:
        await self.wait_for_save(self._settings.cell_timeout)
        self._kernel.close()

    async def variables(self) -> list[str]:
        with contextlib.suppress(CallFailed):  # the next cell reports a death
            if self._kernel.started:
                return list(await self._kernel.call("describe", beside_cells=True))
        return []

    async def has_jobs(self) -> bool:
        """Say whether a process that a cell started is still running."""
        with contextlib.suppress(CallFailed):
            if self._kernel.started:
                return bool(await self._kernel.call("has_children", beside_cells=True))
        return False

    async def scan_workspace(self) -> None:
        """Record what others have done to the workspace, before code of the agent's runs there."""
        self._scans.begin(ScanDepth.FILES)
        await self._scans.wait()

    def save(self, depth: ScanDepth = ScanDepth.WRITTEN) -> None:
        """Begin to save variables and files. That goes on while the model is called."""
        self._due = self._cells
        self._scans.begin(depth)
        if not self._saving:
            self._saving = asyncio.create_task(self._save())

    async def wait_for_save(self, seconds: float | None = None) -> None:
        """Wait for the save. That of variables goes on past the limit, and may be disturbed."""
        await self._scans.wait()
        if not (saving := self._saving):
            return
        await asyncio.wait([saving], timeout=seconds or self._settings.save_wait)
        if saving.done():
            self._saving = None
            saving.result()
        else:
            self._recorder.record(Saved(exact=False))

    async def close(self) -> None:
        if self._saving:
            self._saving.cancel()
            await asyncio.gather(self._saving, return_exceptions=True)
        self._kernel.close()

    async def _save(self) -> None:
        while self._due is not None:
            cells, self._due = self._due, None
            variables, _ = await asyncio.gather(self._save_variables(), self._scans.wait())
            exact = cells == self._cells
            self._recorder.record(Saved(variables, exact=exact, workspace=self._tracked))
        self._saving = None  # not after a failure, which `settle` is to raise

    def _show(self, printed: str) -> None:
        self._recorder.report(Printed(printed))

    async def _save_variables(self) -> str | None:
        if not self._kernel.started or self._kernel.dismissed:
            return None
        try:
            return str(await self._kernel.call("save", beside_cells=True))
        except CallFailed as error:
            if str(error) != self._complaint:
                self._recorder.record(Notice(f"Variables could not be saved: {error}."))
            self._complaint = str(error)
            return None

    async def _restore(self) -> str:
        """Returns what the model needs to know."""
        state, render = self._recorder.state, self._render
        try:
            lost = await self._call("restore", state.snapshot) if state.snapshot else {}
            back, origin = await self._call("describe"), await self._call("moved_from")
        except CallFailed as error:
            self._kernel.close()
            await self._call("describe")  # starts a clean one
            return render("restore_failed", error=error)
        lines = [render("restored", back=clip(", ".join(back), _LISTED_CHARACTERS) or "none")]
        if lost:
            listing = "; ".join(f"{name} ({why})" for name, why in lost.items())
            lines.append(render("not_restored", lost=clip(listing, _LISTED_CHARACTERS)))
        if origin:
            lines.append(render("moved", old=origin, new=self._workspace))
        if state.unsaved:
            cells = "; ".join(f"`{clip(' '.join(code.split()), 120)}`" for code in state.unsaved)
            lines.append(render("not_saved", cells=cells))
        return "\n".join(lines)

    async def _call(self, name: str, *arguments: object) -> Any:
        """Loading a value runs its code, which may hang or crash like a cell."""
        await self._hooks.load()
        try:
            async with asyncio.timeout(max(self._settings.cell_timeout, _LOAD_SECONDS)):
                return await self._kernel.call(name, *arguments)
        except TimeoutError:
            self._kernel.close()
            raise CallFailed("it took too long") from None
        except asyncio.CancelledError:
            self._kernel.close()  # half restored, it would be saved over the whole
            raise
