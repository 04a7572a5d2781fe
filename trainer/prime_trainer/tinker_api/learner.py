"""This learner trains on a server, which gives log-probabilities and takes their gradients.

The losses are computed here. The server's `importance_sampling` loss, taken against the policy's
own log-probabilities, then has exactly their gradient.
"""

import secrets
import time
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path
from typing import Any

import torch

from prime_trainer.episodes import TinkerServer, TrainerError, TrainingJob
from prime_trainer.learner import MAX_GRADIENT_NORM, NOT_FINITE, Measures, Stopped
from prime_trainer.losses import divergence, policy_loss
from prime_trainer.rows import TokenRow
from prime_trainer.tinker_api.checkpoints import FILE, Checkpoints, read_checkpoints
from prime_trainer.tinker_api.service import TinkerFailure, TinkerService

# These are the local learner's, but for `eps`: SkyRL divides each gradient by its row's length.
_ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-12, "weight_decay": 0}
_RESUMABLE_SECONDS = 14 * 86400  # after which the server may drop a run's saved state
_STOPPING_SECONDS = 30  # that a call may still take once the trainer has been asked to stop
_GO_ON = "Run the same command to go on"


class TinkerLearner:
    """This learner keeps the weights and the optimiser on a server of the Tinker API."""

    def __init__(
        self, job: TrainingJob, server: TinkerServer, folder: Path, is_stopped: Callable[[], bool]
    ) -> None:
        self._job = job
        self._server = server
        self._folder = folder
        self._is_stopped = is_stopped
        self._service = TinkerService(server)
        self._sdk = self._service.sdk
        self._start = read_checkpoints(Path(job.start)) if job.start else None
        self._trainer: Any = None  # the SDK's client, once it is restored
        self._done = 0

    def restore(self) -> int:
        saved = _checkpoints_in(self._folder)
        self._trainer = self._call(lambda: self._new_trainer(saved))
        return saved.done if saved and saved.round == self._job.round else 0

    def step(self, rows: list[TokenRow], rate: float) -> Measures:
        scoring = [self._datum(row, weights=[0] * len(row.places)) for row in rows]
        outputs = self._call(lambda: self._trainer.forward(scoring, "cross_entropy"))
        measures = Measures(places=sum(len(row.places) for row in rows))
        data = [
            self._gradient(row, output["logprobs"].tolist(), measures)
            for row, output in zip(rows, outputs.loss_fn_outputs, strict=True)
        ]
        if self._is_stopped():
            raise Stopped
        self._call(lambda: self._trainer.forward_backward(data, "importance_sampling"))
        adam = self._sdk.AdamParams(learning_rate=rate, grad_clip_norm=MAX_GRADIENT_NORM, **_ADAM)
        self._call(lambda: self._trainer.optim_step(adam))
        return measures

    def save(self, done: int) -> None:
        self._done = done
        state = self._call(lambda: self._trainer.save_state(_new_name(), _RESUMABLE_SECONDS))
        self._replace(self._folder, Checkpoints(self._job.round, done, state.path))

    def finish(self) -> None:
        state = self._call(lambda: self._trainer.save_state(_new_name()))
        sampler = self._call(lambda: self._trainer.save_weights_for_sampler(_new_name()))
        adapter = Checkpoints(self._job.round, self._done, state.path, sampler.path)
        self._replace(Path(self._job.target), adapter)

    def _new_trainer(self, saved: Checkpoints | None) -> Any:
        client = self._service.client
        if saved:
            return client.create_training_client_from_state_with_optimizer(saved.state)
        if self._start:
            return client.create_training_client_from_state(self._start.state)
        recipe = self._job.recipe
        seed = recipe.seed % 2**31
        return client.create_lora_training_client(
            self._server.model, recipe.rank, seed, train_unembed=False
        )

    def _gradient(self, row: TokenRow, scores: list[float], measures: Measures) -> Any:
        """Add a row's loss to the measures, and return the datum that gives its gradient."""
        logprobs = torch.tensor([scores[place - 1] for place in row.places], requires_grad=True)
        measures.tokens += 2 * len(scores)
        if row.supervised:
            losses = -logprobs
        else:
            sampled = torch.tensor(row.logprobs) if row.is_sampled else logprobs.detach()
            advantages = torch.tensor(row.advantages)
            if row.teacher:  # The advantage of a token under the reverse KL divergence.
                advantages = advantages + self._teach(row.teacher) - logprobs.detach()
                measures.tokens += len(row.teacher.tokens)
            losses = policy_loss(logprobs, sampled, torch.tensor(row.greedy), advantages)
            if row.is_sampled:
                measures.drift += divergence(logprobs.detach(), sampled).sum().item()
                measures.sampled += len(sampled)
        loss = row.weight * losses.sum() / measures.places
        [gradient] = torch.autograd.grad(loss, logprobs)
        if not (loss.isfinite() and gradient.isfinite().all()):
            raise TrainerError(NOT_FINITE)
        measures.loss += loss.item()
        return self._datum(row, logprobs=logprobs.tolist(), advantages=(-gradient).tolist())

    def _teach(self, row: TokenRow) -> torch.Tensor:
        """Return the log-probabilities of a hinted row's places, by the run's first weights."""
        path = self._start.sampler if self._start else None
        tokens = self._sdk.ModelInput.from_ints(row.tokens)
        model = self._server.model
        scores = self._call(lambda: self._service.sampler(model, path).compute_logprobs(tokens))
        # They are counted from the end, as only some servers have an entry for the first token.
        return torch.tensor([scores[place - len(row.tokens)] for place in row.places])

    def _datum(self, row: TokenRow, **by_place: list[float]) -> Any:
        """Return a row as the API takes it, with 0 for the tokens that are not the agent's."""
        inputs = {"target_tokens": self._tensor(row.tokens[1:], "int64")}
        for name, values in by_place.items():
            own = dict(zip(row.places, values, strict=True))
            padded = [float(own.get(at, 0)) for at in range(1, len(row.tokens))]
            inputs[name] = self._tensor(padded, "float32")
        tokens = self._sdk.ModelInput.from_ints(row.tokens[:-1])
        return self._sdk.Datum(model_input=tokens, loss_fn_inputs=inputs)

    def _tensor(self, values: list[int] | list[float], dtype: str) -> Any:
        return self._sdk.TensorData(data=values, dtype=dtype, shape=[len(values)])

    def _replace(self, folder: Path, checkpoints: Checkpoints) -> None:
        """Record new checkpoints in a folder, and delete those that it named before."""
        old = _checkpoints_in(folder)
        checkpoints.write(folder)
        if old:
            self._call(lambda: self._service.delete(old.paths))

    def _call(self, call: Callable[[], Any]) -> Any:
        """Return the value of a call to the server. The SDK retries it until patience runs out."""
        future = self._service.start(call)
        began = time.monotonic()
        while not wait([future], timeout=0.2).done:
            waited = time.monotonic() - began
            if waited > self._server.patience or (
                self._is_stopped() and waited > _STOPPING_SECONDS
            ):
                raise TrainerError(
                    f"The Tinker server gave no answer for {waited:.0f} s. Check the connection "
                    f"and your account's balance, or raise stall_timeout. {_GO_ON}."
                )
        try:
            return future.result()
        except TinkerFailure as error:
            remedy = f"{_GO_ON}, or add --restart if the server has lost the run's weights"
            raise TrainerError(f"The Tinker server failed: {error}. {remedy}.") from error


def _checkpoints_in(folder: Path) -> Checkpoints | None:
    return read_checkpoints(folder) if (folder / FILE).exists() else None


def _new_name() -> str:
    return f"prime-{secrets.token_hex(6)}"
