"""The local learner trains an adapter with this machine's processors."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import torch

from prime_trainer.episodes import DIRECTIONS, STATE, TrainerError, TrainingJob
from prime_trainer.learner import MAX_GRADIENT_NORM, NOT_FINITE, Measures, Stopped
from prime_trainer.policy import Policy
from prime_trainer.processes import ProcessGroup
from prime_trainer.projection import Directions, Projection, main_directions
from prime_trainer.rows import TokenRow
from prime_trainer.step import Stepper


class LocalLearner:
    """This learner loads the model's weights, and keeps its state in the run's folder."""

    def __init__(
        self,
        job: TrainingJob,
        folder: Path,
        rehearsed: list[TokenRow],
        is_stopped: Callable[[], bool],
        notify: Callable[[str], None],
    ) -> None:
        recipe = job.recipe
        self._job = job
        self._notify = notify
        self._file = folder / STATE
        self._processes = ProcessGroup()
        torch.manual_seed(recipe.seed)
        self._policy = Policy(job.checkpoint, job.start, recipe.rank, bits=recipe.bits)
        if self._policy.slow_path_notice and not job.round:
            notify(self._policy.slow_path_notice)
        weights = self._policy.weights.values()
        self._optimiser = torch.optim.AdamW(weights, recipe.rate, weight_decay=0, fused=True)
        self._stepper = Stepper(self._policy, is_stopped)
        self._projection = Projection(self._policy, self._directions(rehearsed, is_stopped))
        if not job.start:
            self._projection.project_weights()

    def restore(self) -> int:
        if not self._file.exists():
            return 0
        state = torch.load(self._file, self._policy.device)
        self._policy.model.load_state_dict(state["weights"], strict=False)
        self._optimiser.load_state_dict(state["optimiser"])
        return int(state["done"]) if state["round"] == self._job.round else 0

    def step(self, rows: list[TokenRow], rate: float) -> Measures:
        measures = self._stepper.backward(rows)
        self._projection.project_gradients()
        norm = torch.nn.utils.clip_grad_norm_(self._policy.weights.values(), MAX_GRADIENT_NORM)
        if not norm.isfinite():
            raise TrainerError(NOT_FINITE)
        self._optimiser.param_groups[0]["lr"] = rate
        with self._projection.projecting_update():
            self._optimiser.step()
        return measures

    def save(self, done: int) -> None:
        state = {"round": self._job.round, "done": done, "weights": self._policy.weights}
        self._write(self._file, state | {"optimiser": self._optimiser.state_dict()})

    def finish(self) -> None:
        if self._processes.leads:
            self._policy.save(self._job.target)
        self._processes.close()

    def _directions(self, rehearsed: list[TokenRow], is_stopped: Callable[[], bool]) -> Directions:
        """Return the main directions of the rehearsed inputs, which one process finds once."""
        if not rehearsed:
            return {}
        file = self._file.with_name(DIRECTIONS)
        if self._processes.leads and not file.exists():
            self._notify("Reading the rehearsed sessions. On a CPU that takes a few minutes.")
            with contextlib.suppress(Stopped):
                self._write(file, main_directions(self._policy, rehearsed, is_stopped))
        if not any(self._processes.total(file.exists())):  # The others wait here.
            raise Stopped
        return dict(torch.load(file, self._policy.device))

    def _write(self, file: Path, value: object) -> None:
        if self._processes.leads:
            draft = file.with_name(f"{file.name}.new")
            torch.save(value, draft)
            draft.replace(file)
