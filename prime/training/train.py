"""`prime train`: rounds of collecting and training, which end in an adapter for the gate."""

import asyncio
import contextlib
import dataclasses
import functools
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import msgspec

from prime.core import events as e
from prime.core.adapters import Adapter
from prime.core.errors import PrimeError, UsageError
from prime.core.text import counted
from prime.models.adapter_servers import Vllm
from prime.sessions.trial import Trial
from prime.training import readiness
from prime.training.adapter_gate import AdapterGate
from prime.training.buffer.buffer import USES, TrainingBuffer
from prime.training.practice import PracticeRound
from prime.training.process_state import TrainingState
from prime.training.ray_training import fit_on
from prime.training.runs import TrainingRun, latest_runs
from prime.training.subprocesses import run_trainer
from prime_archive.backend import Attempt, SearchState, TasksUntried
from prime_archive.search import begin
from prime_archive.tasks import Day, Suite
from prime_archive.variant import ROOT, digest_of
from prime_trainer.episodes import JOB, ProgressPoint, Recipe, TrainingJob

GROUP, TASKS_A_ROUND = 4, 16
_TEMPERATURE = 0.8
_RETRIES, _SMALL_RETRIES = 1, 6  # of a task, in one round
_RATE, _SMALL_RATE = 1e-4, 5e-4
_FAILURES, _MOST_VALIDATION, _RESUMED_DAYS = 3, 32, 14
_A_YEAR = 365 * 86400


@dataclasses.dataclass(frozen=True)
class TrainingPlan:
    practises: bool = False  # on the suite's training tasks
    rollouts: int = 600
    jobs: int = 8
    teacher: str | None = None
    gated: bool = True
    restart: bool = False
    seed: int | None = None


class Training(AdapterGate):
    def __init__(
        self,
        suite: Suite,
        plan: TrainingPlan,
        tell: e.Report,
        on_progress: Callable[[TrainingRun], None] = lambda _: None,
        **flags: Any,
    ) -> None:
        super().__init__(suite, tell, **flags)
        self._plan, self._on_progress = plan, on_progress
        self.switches = TrainingState(self._home)
        if self._settings(self._workspace(None), None, variant=ROOT).adapter:
            raise UsageError("Your `adapter` setting would overrule a new one. Remove it.")

    async def train(self) -> TrainingRun:
        with self.switches.trainer.claim():
            async with self.connected() as self._model:
                await self._prepare()
                run = self._run = self._find_run()
                self._open_budget(run.search, self._plan.rollouts, self._plan.jobs)
                try:
                    with self._rollouts.reserving(await self._reserve(self._plan.gated)):
                        while run.stage in ("collecting", "training"):
                            await self._round()
                    await self._conclude(self._plan.gated)
                except TasksUntried as error:
                    raise PrimeError(f"{error} Run the same command to go on.") from error
        return run

    def save(self, state: SearchState) -> None:
        self._run.save(self._store)
        self._on_progress(self._run)

    async def _prepare(self) -> None:
        from prime.engine import weights

        def tell(news: e.Json) -> None:
            self._tell(
                e.Notice(news["notice"]) if "notice" in news else e.Progress(*news["progress"])
            )

        gpus = self._cluster.gpus if self._cluster else 0
        if not (ready := await readiness.examine(self._model, self.settings, gpus)).able:
            raise UsageError(ready.text)
        if self._cluster and not gpus:
            self.notify("The cluster has no GPU, so the trainer runs on this machine.")
        await self.switches.wake()  # after a run that was killed
        await self.catch_up()
        if self._plan.teacher:
            await self._hire(self._plan.teacher)
        name = self._checkpoint_name = str(Path(ready.checkpoint).expanduser())
        try:
            self._checkpoint = (await asyncio.to_thread(weights.fetch, name, tell)).absolute()
        except weights.UNREACHABLE as error:
            raise PrimeError(f"{name} could not be had: {error}. Check train_model.") from error
        self._revision = weights.revision(self._checkpoint)
        self._start = self._serving_adapter(self._revision)

    def _find_run(self) -> TrainingRun:
        """The one that was cut short, if all about it is the same, or else a new one."""
        plan, settings = self._plan, self.settings
        about = [self.variant.id, self._revision, self.suite.name, plan.practises, plan.teacher]
        about += [settings.audience] if settings.audience else []
        key = digest_of([about, settings.train_objectives, self._ground(self.settings_for(ROOT))])
        digests = {task.id: task.digest for task in self.suite.tasks}
        for run in (each for each in latest_runs(self._store) if each.stage != "ended"):
            if (
                run.key == key
                and not plan.restart
                and run.search.digests.items() <= digests.items()
            ):
                self.conditions = run.conditions
                self.notify(f"Resuming after {counted(len(run.points), 'step')}.")
                return run
            old = time.time() - run.started > _RESUMED_DAYS * 86400
            if old or run.key == key or run.search.incumbent != self.variant.id:
                self._end(run, "It was given up for a new run.")
        seed = secrets.randbits(32) if plan.seed is None else plan.seed
        state = begin(self.variant, self.splits(), min(plan.rollouts, 10 * _MOST_VALIDATION), seed)
        if plan.practises:
            if not state.splits["train"]:
                raise UsageError("No task is left to practise on. Label some with the split train.")
            guess = self.estimate(self._model, self.suite.tasks, plan.rollouts)
            self.notify(f"Up to {plan.rollouts} rollouts on {self._model.name}. {guess}")
        names = secrets.token_hex(6), key, self._model.name, self.suite.name
        return TrainingRun(*names, time.time(), self.conditions, state)

    async def _round(self) -> None:
        run = self._run
        key = digest_of([run.id, run.round])[:12]
        if run.stage == "collecting":
            if not (buffer := await self._collect()):
                run.stage = "gate"
                return
            self._set_job(buffer, key)
        await self._fit()
        if not self._home.adapter_folder(key).exists():  # the time ran out before it began
            run.stage = "gate"
            return
        parent = self._start.id if self._start else None
        facts = key, run.model, self._checkpoint_name, self._revision, parent
        Adapter(*facts, audience=self.settings.audience).save(self._home)
        last, run.adapter = run.adapter, key
        run.round, run.practised, run.drawn = run.round + 1, run.practised + len(run.drawn), []
        run.stage = "collecting" if self._plan.practises else "gate"
        self._rollouts.charge()
        await self._discard(last)

    def _set_job(self, buffer: TrainingBuffer, key: str) -> None:
        run = self._run
        (folder := run.folder(self._home)).mkdir(parents=True, exist_ok=True)
        (folder / JOB).write_bytes(msgspec.msgpack.encode(self._job(buffer, key)))
        self._store.variants.mark_seen(buffer.tasks)
        run.counts = dict(Counter(run.counts) + buffer.counts)
        run.stage, run.skills = "training", sorted({*run.skills, *buffer.skills})
        self._rollouts.charge()
        uses = ", ".join(counted(buffer.counts[use], noun) for use, noun in USES.items())
        self.notify(f"Round {run.round + 1} has {uses}.")

    async def _fit(self) -> None:
        run = self._run
        async with self._resting():
            try:
                async with asyncio.timeout(min(self._rollouts.left().seconds, _A_YEAR)):
                    await self._run_trainer(run.folder(self._home))
            except TimeoutError:
                self.notify("The time for training has run out.")
            except PrimeError as error:
                run.verdict, run.failures = str(error), run.failures + 1
                self._rollouts.charge()
                if run.failures >= _FAILURES:  # or the watcher would try it for ever
                    self._end(run, f"{error} The run was given up.")
                raise
        run.verdict, run.failures = "", 0

    async def _run_trainer(self, folder: Path) -> None:
        log, processes = self._log, self.settings.train_processes
        if self._cluster and self._cluster.gpus:
            model = self._checkpoint_name, self._revision
            await fit_on(self._cluster.ray, folder, log, model, self._note, processes)
        else:
            await run_trainer(log, "fit", folder, on_event=self._note, processes=processes)

    async def _collect(self) -> TrainingBuffer | None:
        """None once there is nothing new to train on."""
        run = self._run
        if run.round:
            buffer = self._buffer([run.adapter, self._start.id if self._start else None])
        else:
            buffer = await asyncio.to_thread(self._live_buffer, self._start)
        # Half of the time that is left stays for training on it.
        with self._rollouts.reserving(0, min(max(self._rollouts.left().seconds, 0), _A_YEAR) / 2):
            practised = self._plan.practises and await self._practise(buffer)
        run.collected = time.time()
        await asyncio.to_thread(buffer.add_examples)
        usable = any(buffer.counts[each] for each in self.settings.train_objectives)
        return buffer if practised or (usable and not run.round) else None

    async def _practise(self, buffer: TrainingBuffer) -> bool:
        run, objectives = self._run, self.settings.train_objectives
        tasks = [day[0] for day in self._search.part("train")]  # later ones do not stand alone
        group = 1 if self._host.merges or objectives == ("examples",) else GROUP
        waves = self.settings.hinted_retries
        if waves is None:
            waves = _SMALL_RETRIES if self._model.profile.small else _RETRIES
        waves = (waves + bool(self._teacher)) * (objectives != ("rewards",))
        if not run.drawn:
            count = min(self._rollouts.affordable() // max(group, waves), TASKS_A_ROUND, len(tasks))
            run.drawn = [tasks[(run.practised + n) % len(tasks)].id for n in range(int(count))]
        if not (drawn := [task for task in tasks if task.id in run.drawn]):
            return False
        self.mark_seen([[task] for task in drawn])
        latest = run.adapter if not self._host.merges else None
        if latest and await self._refusal(latest):
            return False
        practice = PracticeRound(
            self._rollouts,
            self._store.lessons,
            self._models,
            buffer,
            self._draft(latest) if latest else self.variant,
            tasks,
            [f"{run.search.seed} {run.round} {n}" for n in range(group)],
            run.model,
            self._teacher.get("model", ""),
        )
        tried = dict(run.retries)  # kept only at the end, so that a resume makes the same retries
        if (reward := await practice.run(drawn, waves, tried)) is not None:
            telling = len(drawn) >= min(len(tasks), TASKS_A_ROUND // 2)  # as the last may be tiny
            run.retries, run.rewards = (
                tried,
                run.rewards[: run.round] + [round(reward, 3)] * telling,
            )
        return reward is not None

    def _trial_for(self, day: Day, attempt: Attempt) -> Trial:
        if attempt.draw:  # the weights are to do without the skills that were learned
            return Trial(without=self._learned_skills, temperature=_TEMPERATURE)
        return (
            Trial(examples=attempt.examples)
            if attempt.examples
            else super()._trial_for(day, attempt)
        )

    @functools.cached_property
    def _learned_skills(self) -> list[str]:
        return [str(s.place) for s in self._library.all("skill") if s.entry.origin == "learned"]

    def _job(self, buffer: TrainingBuffer, key: str) -> TrainingJob:
        run, settings, folder = self._run, self.settings, self._home.adapter_folder
        rate = settings.train_rate or (_SMALL_RATE if self._model.profile.small else _RATE)
        logs = settings.train_logs and str(
            Path(settings.train_logs).expanduser().absolute() / run.id
        )
        return TrainingJob(
            str(self._checkpoint),
            str(folder(self._start.id)) if self._start else None,
            str(folder(key)),
            run.round,
            Recipe(settings.train_objectives, rate, run.search.seed, bits=settings.train_bits),
            buffer.episodes,
            buffer.examples,
            logs,
        )

    def _note(self, news: ProgressPoint | str) -> None:
        """Steps since the trainer last saved come again after a kill."""
        if isinstance(news, str):
            self.notify(news)
            return
        run, point = self._run, news
        run.points = [p for p in run.points if (p.round, p.step) < (point.round, point.step)]
        run.points.append(point)
        self._rollouts.charge()

    @contextlib.asynccontextmanager
    async def _resting(self) -> AsyncIterator[None]:
        with self._meter.share() as share:
            try:
                if self._host.is_here and not (self._cluster and self._cluster.gpus):
                    if isinstance(self._host, Vllm):
                        self.switches.note_sleep(await self._models.address(None))
                    await self._host.rest()
                yield
            finally:
                await self.switches.wake()
        await self._host.wake()
        self._count_energy(share.joules)
