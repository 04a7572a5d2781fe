"""The agent: stream a reply, run its cell, record both, repeat."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Protocol

from prime.agent.budget import Budget
from prime.agent.cell_parsing import python_blocks
from prime.agent.compaction import Compactor
from prime.agent.extension import Lore
from prime.agent.host_calls import ContextCalls
from prime.agent.minimum_effort import MinimumEffort
from prime.agent.model_requests import ModelRequests
from prime.agent.persistent_kernel import PersistentKernel, ScanDepth, WorkspaceScans
from prime.agent.pictures import PictureCalls
from prime.agent.prompts import AgentConfig, fence
from prime.agent.recorder import Recorder
from prime.agent.spending_limits import OverBudget, SpendingMeter
from prime.agent.variant_hooks import VariantHooks
from prime.core.events import (
    Cell,
    CellFinished,
    Checked,
    Crashed,
    Mode,
    ModeSet,
    Nudged,
    Replied,
    TurnEnded,
    UserCellFinished,
)
from prime.core.text import clip, counted
from prime.models.base import Overflow
from prime.models.model import Model
from prime.store.inbox import Kind
from prime_kernels.kernel import CellResult, HostCall, describe_exit
from prime_kernels.providers import KernelProvider

OUTPUT_CHARACTERS = 16_000
_OBJECTIONS = 3
_SANDBOX_NOTES = {  # by what git prints when the sandbox has refused it
    "git_config": re.compile(r"config: Device or resource busy"),
    "git_refused": re.compile(r"(clean|smudge) filter '?[\w-]+'? failed|failed to sign the data"),
}
_STRATEGY = "prime_strategy_"
NUDGE_AFTER, STUCK_AFTER = 3, 6  # steps in a row that get nowhere
_WHILE_POLLING = 50, 100  # the same, for an agent that may be waiting for something


class Company(Protocol):
    """The agents around this one."""

    def host_calls(self) -> dict[str, HostCall]: ...
    def describe(self) -> list[str]: ...
    def is_working(self) -> bool: ...
    def news(self) -> str | None: ...
    def model_named(self, name: str) -> Model: ...


class Gate(Protocol):
    """The user's consent."""

    @property
    def mode(self) -> Mode: ...
    def host_calls(self) -> dict[str, HostCall]: ...
    async def objection(self, code: str) -> str | None: ...


class Agent:
    def __init__(
        self,
        config: AgentConfig,
        recorder: Recorder,
        provider: KernelProvider,
        models: Callable[[], Sequence[Model]],
        budget: Budget,
        meter: SpendingMeter,
        company: Company,
        gate: Gate,
        lore: Lore,
        tools: Mapping[str, HostCall],
        scans: WorkspaceScans,
        keep_text: Callable[[str], str],
    ) -> None:
        self._config, self._settings, self._render = (
            config,
            config.settings,
            config.prompts.render,
        )
        self._recorder, self._state = recorder, recorder.state
        self._provider, self._budget, self._company = provider, budget, company
        self._gate, self._lore = gate, lore
        self._replies = replies = ModelRequests(models, meter, config, recorder)
        own = ContextCalls(
            recorder, replies, budget, company.model_named, self._settings.max_parallel
        )
        host_calls = {
            "done": self._done,
            **own.by_name(),
            **company.host_calls(),
            **gate.host_calls(),
        }
        self._sight = PictureCalls(recorder)
        host_calls |= {"show": self._sight.show, **lore.host_calls(recorder), **tools}
        helpers = [*config.tools, *["parent"] * config.subagent]
        kernel = provider.kernel(host_calls, recorder.session, config.workspace, helpers)
        code, timeout = config.prompts.variant.code, self._settings.cell_timeout
        self._hooks = hooks = VariantHooks(kernel, code, timeout, self._crashed)
        self._nudged_at = 0  # the number of repeats at which it was told of them
        self._objections = 0  # of the variant's check, in this turn
        self._compactor = Compactor(config, recorder, replies, hooks, self._inventory, keep_text)
        self.persistent_kernel = PersistentKernel(kernel, hooks, config, recorder, scans)
        self._given: tuple[str, str | None] | tuple[None, None] = None, None
        self._close_pending("lost")

    async def run_turn(self) -> TurnEnded:
        recorder, state = self._recorder, self._state
        floor = MinimumEffort(self._config, recorder, self._budget)
        await self._begin()
        while True:
            await self._read_mail("message", "note", "cell")
            if (answer := state.answer) is not None:
                if (
                    not await self._objects(answer)
                    and await self._check()
                    and not await floor.sends_back()
                ):
                    return TurnEnded("done", answer, value=state.value)
                if state.failed_checks >= self._settings.check_attempts:
                    attempts = counted(state.failed_checks, "attempt")
                    return TurnEnded("failed", answer, f"The check still fails after {attempts}.")
            if state.fresh and await self._strategy():
                continue
            if reason := await self._stuck():
                return TurnEnded("failed", reason=reason)
            if reason := self._budget.claim_step():
                return TurnEnded("limit", reason=reason)
            await self.persistent_kernel.prepare()
            self._note_mode()
            if news := self._company.news():
                recorder.record(Nudged(news))
            try:
                await self._reply()
                await self._act()
            except OverBudget as error:
                return TurnEnded("limit", reason=str(error))
            finally:
                self._close_pending("skipped")

    async def run_user_requests(self) -> None:
        """What the user asks for between turns: cells of their own, and compaction."""
        await self._begin()
        await self._read_mail("note", "cell")
        if self._state.focus is not None:
            await self._replies.model.connect(self._recorder.report)
            await self._compactor.make_room(self._replies.model)

    async def _begin(self) -> None:
        self._replies.reset()
        self._objections = 0
        await self.persistent_kernel.prepare()
        self.persistent_kernel.save(
            ScanDepth.FILES
        )  # the user may have changed files since the last turn

    async def _read_mail(self, *kinds: Kind) -> None:
        while cell := self._recorder.take_mail(*kinds):
            await self.persistent_kernel.wait_for_save()
            await self.persistent_kernel.follow_sandbox()
            self._sight.next_cell()
            finish = functools.partial(self._finish_users_cell, cell.code)
            await self.persistent_kernel.run(cell.code, self._output_limit(), finish, shaped=False)
            await self.persistent_kernel.prepare()

    def _finish_users_cell(self, code: str, result: CellResult, seconds: float) -> None:
        output = "\n".join(filter(None, [result.output.rstrip(), self._ending_note(result)]))
        shown = {"code": fence(clip(code, self._output_limit())), "output": output}
        note = self._render("user_cell", **shown)
        self._recorder.record(UserCellFinished(result.status, output, seconds), Nudged(note))

    async def _reply(self) -> None:
        with contextlib.ExitStack() as reservation:  # which lasts until the spending is recorded
            while True:
                try:
                    reply, spent, sample = await self._replies.step(self._fill_context, reservation)
                    break
                except Overflow as overflow:
                    await self._compactor.recover(self._replies.model, overflow)
            self._compactor.calibrate(spent)
            try:
                await (
                    self.persistent_kernel.wait_for_save()
                )  # first, so that a step's save lies within the step
            finally:
                self._recorder.record(reply, spent, *filter(None, [sample]))

    async def _fill_context(self, model: Model) -> None:
        await self._compactor.make_room(model)
        await self.persistent_kernel.prepare()  # a message may have become a variable
        if (cue := self._state.cue) is not None:
            window = self._compactor.tokens(model)
            self._recorder.record(await self._lore.recall(self._recorder, cue, window))

    async def _act(self) -> None:
        state = self._state
        assert state.reply
        if not state.pending and state.answer is None:
            self._recorder.record(
                Nudged(self._render("cut_off" if state.reply.cut_off else "empty"))
            )
        while state.pending and state.answer is None:
            cell = state.pending[0]
            if why := await self._objection(cell):
                self._recorder.record(CellFinished(cell.id, "skipped", why))
            elif (await self._run(cell)).death:
                return  # the cells after it would find none of their variables
            if state.pending:
                await self.persistent_kernel.wait_for_save()

    async def _objection(self, cell: Cell) -> str | None:
        if cell.problem:
            return self._render(cell.problem)
        only_answers = cell.code.lstrip().startswith("done(")
        if not only_answers and (masks := self._recorder.secrets.masks_in(cell.code)):
            return self._render("mask_refused", mask=masks[0])
        return await self._gate.objection(cell.code)

    async def _run(self, cell: Cell) -> CellResult:
        def finish(result: CellResult, seconds: float) -> None:
            status = result.status if self._given[0] is None or result.death else "ok"
            shown = self._shown(cell, result)
            self._recorder.record(CellFinished(cell.id, status, shown, seconds, *self._given))

        self._given = None, None
        self._sight.next_cell()
        await self.persistent_kernel.follow_sandbox()
        result = await self.persistent_kernel.run(
            cell.code, self._output_limit(), finish, shaped=True
        )
        if cell.id.startswith(_STRATEGY) and result.status != "ok" and self._given[0] is None:
            self._hooks.crash("strategy", f"{result.output}\n{self._ending_note(result)}")
        return result

    def _output_limit(self) -> int:
        """Half as many characters as the context has tokens, which is about a sixth of it."""
        return min(OUTPUT_CHARACTERS, self._compactor.tokens(self._replies.model) // 2)

    def _shown(self, cell: Cell, result: CellResult) -> str:
        """The output, and what the model needs to know about how the cell ended."""
        reply, notes = self._state.reply, [self._ending_note(result)]
        if self._config.confined:
            notes += [
                self._render(n) for n, said in _SANDBOX_NOTES.items() if said.search(result.output)
            ]
        if self._given[0] is not None:
            notes.append(self._render("answered"))
        elif reply and reply.fenced and any(itertools.islice(python_blocks(reply.text), 1, 2)):
            notes.append(self._render("more_blocks"))
        return "\n".join(filter(None, [result.output.rstrip(), *notes])) or self._render(
            "no_output"
        )

    def _ending_note(self, result: CellResult) -> str:
        if result.status in ("ok", "error"):
            return ""
        limit = f"{self._settings.cell_timeout:g}"
        return self._render(result.status, seconds=limit, death=result.death)

    async def _done(self, answer: str, value: str | None) -> None:
        reply = self._state.reply
        if not answer and reply:  # a bare done() after the answer in prose
            answer = reply.text.partition("```")[0].strip() if reply.fenced else reply.text.strip()
        self._given = str(answer), value and str(value)

    async def _inventory(self) -> list[list[str]]:
        return [await self.persistent_kernel.variables(), self._company.describe()]

    async def _strategy(self) -> bool:
        """The variant's way to do a whole task. It is a cell, so it is shown, timed and stopped."""
        await self.persistent_kernel.prepare()
        if self._config.subagent or not await self._hooks.has("strategy"):
            return False
        await self._replies.model.connect(self._recorder.report)
        await self.persistent_kernel.wait_for_save()
        step = self._state.steps + 1
        cell = Cell(f"{_STRATEGY}{step}", f"run_strategy({self._state.request!r})")
        self._recorder.record(Replied("", "", [cell], step=step))
        try:
            await self._act()
        finally:
            self._close_pending("skipped")
        return True

    async def _objects(self, answer: str) -> bool:
        """The variant's own check. It is no judge, so after a few tries the answer stands."""
        if self._config.subagent or self._objections >= _OBJECTIONS:
            return False
        if objection := await self._hooks.call("check", self._state.request, answer):
            self._objections += 1
            self._recorder.record(Nudged(clip(objection, self._output_limit()), rejects=True))
        return bool(objection)

    def _crashed(self, crash: Crashed) -> None:
        self._recorder.record(crash)
        if self._gate.mode != "plan":  # where any hook that writes must fail
            self._lore.crashed(crash)

    async def _check(self) -> bool:
        if not (command := self._settings.check):
            return True
        await self.persistent_kernel.wait_for_save()
        await self.persistent_kernel.look()
        result = await self._provider.run(
            command, self._settings.cell_timeout, self._output_limit()
        )
        if result.exit_code == 0:
            self._recorder.record(Checked(command, True, result.output))
            return True
        ending = "timed out" if result.exit_code is None else describe_exit(result.exit_code)
        output = result.output or self._render("no_output")
        nudge = self._render("check_failed", command=command, ending=ending, output=output)
        self._recorder.record(Checked(command, False, result.output), Nudged(nudge))
        return False

    def _note_mode(self) -> None:
        if (mode := self._gate.mode) != (told := self._state.mode):
            note = "mode_plan" if mode == "plan" else "mode_left" if told == "plan" else None
            self._recorder.record(ModeSet(mode), *([Nudged(self._render(note))] if note else []))

    async def _stuck(self) -> str | None:
        state = self._state
        if state.unusable >= STUCK_AFTER:
            return f"The model gave {state.unusable} replies in a row that could not be used."
        if state.repeats < NUDGE_AFTER:
            self._nudged_at = 0
            return None
        # A small model never means to poll.
        polls = not (state.failing or self._replies.model.profile.small) and (
            state.may_progress
            or self._company.is_working()
            or await self.persistent_kernel.has_jobs()
        )
        nudge_after, stuck_after = _WHILE_POLLING if polls else (NUDGE_AFTER, STUCK_AFTER)
        if state.repeats < nudge_after:
            self._nudged_at = 0
        elif not 0 < self._nudged_at <= state.repeats:
            self._nudged_at = state.repeats
            self._recorder.record(Nudged(self._render("repeating", times=state.repeats)))
        elif state.repeats - self._nudged_at >= stuck_after - nudge_after:
            return f"The agent is stuck: it repeated itself for {state.repeats} steps."
        return None

    def _close_pending(self, status: Literal["skipped", "lost"]) -> None:
        """Give every call a result, as providers reject a history in which one has none."""
        if pending := self._state.pending:
            self._recorder.record(
                *(CellFinished(c.id, status, self._render(status)) for c in pending)
            )
