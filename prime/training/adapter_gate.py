"""A run's adapter becomes a variant, and faces the validation tasks and then the gate."""

import contextlib
import dataclasses
import functools
import shlex
import shutil
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

import tomlkit
from msgspec.structs import replace

from prime.core import events as e
from prime.core.adapters import GGUF, Adapter, adapter_for
from prime.core.errors import PrimeError
from prime.core.text import counted
from prime.evaluation.rollout import Rollout
from prime.library.library import Library
from prime.library.recall import version
from prime.models.adapter_servers import AdapterServer, LlamaCpp
from prime.models.base import Outage
from prime.models.model import Model
from prime.training.buffer.build import BufferBuilder
from prime.training.runs import TrainingRun, latest_runs
from prime.training.subprocesses import llama_server, run_trainer
from prime_archive.backend import Attempt, OutOfBudget
from prime_archive.gate import Outcomes
from prime_archive.search import Search, require_scores
from prime_archive.splits import first_tasks
from prime_archive.tasks import Day, Outcome
from prime_archive.variant import SETTINGS, Variant

_KEPT = 3  # adapters that were never promoted
_FEWEST_ROLLOUTS = 6  # for a task of practice


class AdapterGate(BufferBuilder):
    _run: TrainingRun
    _checkpoint: Path
    _start: Adapter | None  # that serves
    _elsewhere: str | None = None  # the URL of a server that has the new weights

    @property
    def _host(self) -> AdapterServer:
        assert self._model.host
        return self._model.host

    @property
    def _log(self) -> Path:
        return self._home.cache / "training.log"

    @functools.cached_property
    def _search(self) -> Search:
        return Search(self, self.suite.tasks, self._run.search, self._rollouts)

    def rollout(self, variant: Variant, day: Day, **limits: float | None) -> Rollout:
        """A draft is not in the archive, and differs from the incumbent only in its settings."""
        found = super().rollout(variant, day, **limits)
        settings = replace(found.settings, learn="auto")  # so that token ids are asked for
        if self._elsewhere and settings.adapter == self._run.adapter:
            settings = replace(settings, base_url=self._elsewhere)
        if variant.operator == "draft":
            variant, settings = self.variant, replace(settings, variant=self.variant.id)
        return Rollout(found.suite, variant, settings)

    async def run(
        self, variant: Variant, day: Day, attempt: Attempt, pay: Callable[[float], None]
    ) -> list[Outcome]:
        outcomes = await super().run(variant, day, attempt, pay)
        for outcome in outcomes:
            self._count_energy(outcome.joules)
        return outcomes

    def _count_energy(self, joules: float | None) -> None:
        if joules is not None:
            self._run.joules = (self._run.joules or 0) + joules

    def _draft(self, adapter: str, absorbed: Sequence[str] = ()) -> Variant:
        return self._archive.draft(self.variant, self._settings_file(adapter, absorbed))

    def _settings_file(self, adapter: str, absorbed: Sequence[str]) -> dict[str, str]:
        own = dict(self.variant.settings) | {"adapter": adapter}
        before = own.pop("absorbed", [])
        if skills := sorted({*absorbed, *(before if self._start else [])}):
            own["absorbed"] = skills
        return {SETTINGS: tomlkit.dumps(own)}

    async def _reserve(self, gated: bool) -> int:
        """The rollouts that the gate will need. Its sealed tasks get at most half of all."""
        search, state = self._search, self._run.search
        if not gated:
            return 0
        validation = sum(map(len, search.validation)) * (1 + self.settings.skills)
        if not state.sized:
            if self.settings.max_time or self.settings.max_cost:  # to learn what a rollout takes
                with contextlib.suppress(OutOfBudget):
                    require_scores(await self._rollouts.measure(self.variant, search.validation))
            look = first_tasks(search.part("sealed"), int(self._rollouts.affordable() / 4))
            state.splits["sealed"], state.sized = [day[0].id for day in look], True
        known = self._rollouts.known(self.variant, search.validation)
        unknown = sum(map(len, search.validation)) - len(known)
        return 2 * sum(map(len, search.part("sealed"))) + validation + unknown

    async def _conclude(self, gated: bool) -> None:
        run = self._run
        if not (run.adapter and run.points):
            await self._discard(run.adapter)
            run.adapter = None
            verdict = "There is nothing to learn from. See `prime train status`, or name a suite."
            if run.round or run.drawn or self._rollouts.affordable() < _FEWEST_ROLLOUTS:
                verdict = "No step was taken. Raise the budget, or allow more objectives."
            self._end(run, verdict)
            return
        self._rollouts.charge()
        async with self._served(run.adapter) as refusal:
            if refusal or not gated:
                self._enter(run.adapter, [])
                verdict = refusal or "It has not been tested."
                run.advice = "" if refusal else self._how_to_test()
            else:
                verdict = await self._examine(run.adapter)
        self._end(run, verdict)
        await self._prune()

    async def _examine(self, adapter: str) -> str:
        search, rollouts = self._search, self._rollouts
        self.mark_seen(search.validation)
        try:
            old = await rollouts.measure(self.variant, search.validation)
            absorbed = await self._absorbed(adapter, old)
            new = await rollouts.measure(
                variant := self._enter(adapter, absorbed), search.validation
            )
        except OutOfBudget:
            self._enter(adapter, [])
            self._run.advice = self._how_to_test()
            return "The budget ran out before it was tested."
        require_scores(old)
        before, after = (sum(each.score or 0 for each in o.values()) for o in (old, new))
        if after < before:  # so no sealed task is spent on it
            return f"No better: {after:g} of {len(old)} validation tasks, against {before:g}."
        verdict = await search.decide(variant, insist=not old)
        change = self._promote(variant, verdict, "learning")
        run = self._run
        run.promoted = bool(change and change.status == "applied")
        if run.promoted:
            run.advice = "It was promoted for new sessions. To go back: prime archive rollback"
        elif change:
            run.advice = f"It waits for you: prime changes approve {change.id}"
        elif verdict.finding == "not enough evidence":
            run.advice = f"To use it all the same: prime archive promote {variant.name}"
        return str(verdict)

    def _how_to_test(self) -> str:
        suite = shlex.quote(self.suite.name)
        return f"To test it: prime archive promote {self._run.variant} --suite {suite}"

    async def _absorbed(self, adapter: str, old: Outcomes) -> list[str]:
        """The taught skills without which it passes as often as the incumbent does with them."""
        library = Library(self._home, self._store, self.settings, None, self.notify)
        found = filter(None, map(library.at, self._run.skills)) if self.settings.skills else ()
        taught = {str(s.place): version(s) for s in found if s.entry.origin == "learned"}
        users: dict[str, list[str]] = {}  # the tasks for which each was recalled
        for key, outcome in old.items():
            for record in self._store.read(outcome.session, "recalled"):
                assert isinstance(record.event, e.Recalled)
                for place in taught.keys() & record.event.used:
                    users.setdefault(taught[place], []).append(key)
        if not users:
            return []
        new = await self._rollouts.measure(self._draft(adapter, [*users]), self._search.validation)
        return [
            skill
            for skill, keys in users.items()
            if sum(new[k].score or 0 for k in keys) >= max(sum(old[k].score or 0 for k in keys), 1)
        ]

    def _enter(self, adapter: str, absorbed: list[str]) -> Variant:
        run = self._run
        reason = f"It has new weights, from {counted(len(run.points), 'step')} of training."
        if absorbed:
            names = ", ".join(each.rpartition("@")[0] for each in absorbed)
            reason += f" They stand in for the skills {names}."
        variant = self.derive(self.variant, self._settings_file(adapter, absorbed), reason, "train")
        run.variant = variant.name
        return variant

    @contextlib.asynccontextmanager
    async def _served(self, adapter: str) -> AsyncIterator[str | None]:
        """Yields why it cannot be served. A session would do without it, and so test nothing."""
        folder, host = self._home.adapter_folder(adapter), self._host
        if host.merges and host.gguf and not (folder / GGUF).exists():
            self.notify(f"Merging it into a GGUF file for {host.title}.")
            await run_trainer(
                self._log, "merge", self._checkpoint, folder, host.gguf, folder / GGUF
            )
        async with contextlib.AsyncExitStack() as stack:
            if isinstance(host, LlamaCpp):
                server = llama_server(folder / GGUF, self._model.profile.window or 0, self._log)
                self._elsewhere = await stack.enter_async_context(server)
            yield await self._refusal(adapter)

    async def _refusal(self, adapter: str) -> str | None:
        address = await self._models.address(None)
        address = dataclasses.replace(address, url=self._elsewhere or address.url)
        model = Model(address, replace(self.settings, adapter=None), self._home)
        try:
            await model.connect(lambda _: None)
            await model.adopt(adapter)
        except Outage:
            raise
        except PrimeError as error:
            return f"Refused, as it cannot be served: {error}"
        finally:
            await model.close()
        return None

    def _end(self, run: TrainingRun, verdict: str) -> None:
        if run.promoted and run.adapter and isinstance(self._host, LlamaCpp):
            run.advice += (
                f"\nStart llama-server with -m {self._home.adapter_folder(run.adapter) / GGUF}"
            )
        run.stage, run.verdict = "ended", verdict
        run.save(self._store)
        shutil.rmtree(run.folder(self._home), ignore_errors=True)

    async def _prune(self) -> None:
        """Those that were ever promoted stay, for a rollback or its undo."""
        promoted = self._store.changes.latest(action="promote")
        kept = {self._archive.find(change.origin).settings.get("adapter") for change in promoted}
        runs = [run for run in latest_runs(self._store) if run.stage == "ended" and run.adapter]
        runs = [run for run in runs if run.model == self._model.name]
        for run in [run for run in runs if run.adapter not in kept][_KEPT:]:
            await self._discard(run.adapter)
            run.adapter, run.advice = None, "Its weights have been removed, to make room."
            run.save(self._store)

    async def _discard(self, key: str | None) -> None:
        if adapter := adapter_for(self._home, key, self._model.name):
            await self._host.forget(adapter)
            shutil.rmtree(self._home.adapter_folder(adapter.id))
