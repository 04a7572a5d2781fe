"""A step computes the gradient of one batch of rows, under all three objectives."""

import re
from collections.abc import Callable
from dataclasses import astuple, replace

import torch

from prime_trainer.learner import Measures, Stopped
from prime_trainer.losses import divergence, hint_loss, policy_loss
from prime_trainer.packing import Pack, pack
from prime_trainer.policy import Policy
from prime_trainer.processes import ProcessGroup
from prime_trainer.rows import TokenRow

_LEAST_PACK_TOKENS = 256
_USUAL_PACK_TOKENS = 4096
_MOST_PACK_TOKENS = 32_768
_NO_MEMORY = re.compile("allocate|out of memory|ALLOC_FAILED")  # as torch's libraries word it


class Stepper:
    """The stepper computes a batch's gradient, in packs that fit in memory."""

    def __init__(self, policy: Policy, is_stopped: Callable[[], bool] = lambda: False) -> None:
        self.policy = policy
        self._is_stopped = is_stopped
        self._processes = ProcessGroup()
        # A CPU's step should take seconds, as a stop waits for the pack that is under way.
        fitting = policy.most_tokens if policy.device.type == "cuda" else 0
        self.pack_tokens = min(max(fitting, _USUAL_PACK_TOKENS), _MOST_PACK_TOKENS)
        self._teacher_outputs: dict[
            TokenRow, tuple[torch.Tensor, torch.Tensor]
        ] = {}  # by the teacher's row

    def backward(self, rows: list[TokenRow]) -> Measures:
        """Compute the gradient. Each process takes some of the rows, and all end with the same."""
        try:
            own = self._within_memory(self._processes.own(rows))
        except Stopped:
            own = Measures(stopped=1)
        summable = replace(own, loss=own.loss * own.places)
        loss, drift, *counts = self._processes.total(*astuple(summable))
        whole = Measures(loss, drift, *map(int, counts))
        if whole.stopped:
            raise Stopped
        self._processes.pool_gradients(
            self.policy.weights.values(), own.places / max(whole.places, 1)
        )
        return replace(whole, loss=loss / max(whole.places, 1))

    def _within_memory(self, rows: list[TokenRow]) -> Measures:
        """Compute the gradient, with fewer tokens at a time whenever memory runs out.

        That gives the same gradient. A row that does not fit even so is left out.
        """
        policy = self.policy
        kept = sorted(rows, key=lambda row: len(row.tokens))
        initial_limits = self.pack_tokens, policy.tokens_in_memory, policy.offloads
        while True:
            policy.model.zero_grad()
            try:
                return replace(self._backward(kept), skipped=len(rows) - len(kept))
            except RuntimeError as error:
                if not (isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(str(error))):
                    raise
            if policy.device.type == "cuda":
                torch.cuda.empty_cache()
            if not self._shrink(len(kept[-1].tokens)):
                self.pack_tokens, policy.tokens_in_memory, policy.offloads = initial_limits
                kept.pop()

    def _shrink(self, longest: int) -> bool:
        """Take the next measure that saves memory. Return False if none is left."""
        policy = self.policy
        if self.pack_tokens > _LEAST_PACK_TOKENS or policy.tokens_in_memory:
            self.pack_tokens = max(self.pack_tokens // 2, _LEAST_PACK_TOKENS)
            policy.tokens_in_memory = (
                min(policy.tokens_in_memory, self.pack_tokens) if self.pack_tokens > longest else 0
            )
        elif not policy.offloads and policy.device.type == "cuda":
            policy.offloads = True
        else:
            return False
        return True

    def _backward(self, rows: list[TokenRow]) -> Measures:
        self._teach(
            [r.teacher for r in rows if r.teacher and r.teacher not in self._teacher_outputs]
        )
        measures = Measures(places=sum(len(row.places) for row in rows))
        for each in self._packs(rows):
            if self._is_stopped():
                raise Stopped
            with self.policy.computing():
                loss = self._loss(each, measures) / measures.places
                loss.backward()
            measures.loss += loss.item()
            measures.tokens += len(each.tokens)
        return measures

    def _loss(self, pack: Pack, measures: Measures) -> torch.Tensor:
        """Return the loss of rewards, hints and examples, summed over the pack's tokens."""
        device = self.policy.device
        rows = pack.rows

        def by_token(values: Callable[[TokenRow], list[float] | list[bool]]) -> torch.Tensor:
            return torch.tensor([each for row in rows for each in values(row)], device=device)

        hinted = by_token(lambda row: [bool(row.teacher)] * len(row.places))
        supervised = by_token(lambda row: [row.supervised] * len(row.places))
        others = None
        teacher = None
        if taught := [self._teacher_outputs[row.teacher] for row in rows if row.teacher]:
            ids, teacher = (torch.cat(each).to(device) for each in zip(*taught, strict=True))
            others = ids.new_zeros(len(hinted), ids.shape[1]).index_put((hinted,), ids)
        logprobs, of_others = self.policy.score(pack, others)
        sampled = by_token(lambda r: r.logprobs)
        greedy = by_token(lambda r: r.greedy)
        is_sampled = by_token(lambda row: [row.is_sampled] * len(row.places))
        measures.drift += divergence(logprobs.detach(), sampled)[is_sampled].sum().item()
        measures.sampled += int(is_sampled.sum())
        losses = policy_loss(logprobs, sampled, greedy, by_token(lambda r: r.advantages))
        losses = losses - logprobs * supervised
        if of_others is not None and teacher is not None:
            hints = hint_loss(of_others[hinted], teacher)
            losses = losses.index_put((hinted,), hints, accumulate=True)
        return (losses * by_token(lambda row: [row.weight] * len(row.places))).sum()

    def _teach(self, rows: list[TokenRow]) -> None:
        """Compute and keep the teacher's likeliest tokens for these hinted rows."""
        for each in pack(rows, self.pack_tokens, branches=self.policy.branches):
            if self._is_stopped():
                raise Stopped
            with self.policy.computing():
                found = self.policy.teach(each)
            sizes = [len(row.places) for row in each.rows]
            ids, logprobs = (part.cpu().split(sizes) for part in found)
            self._teacher_outputs |= dict(
                zip(each.rows, zip(ids, logprobs, strict=True), strict=True)
            )

    def _packs(self, rows: list[TokenRow]) -> list[Pack]:
        """Pack the rows at whichever of two sizes takes less work.

        Small packs repeat what their rows share, and large ones recompute their activations.
        """
        policy = self.policy

        def work(packs: list[Pack]) -> float:
            return sum(n * (2 + policy.recomputed(n)) for n in (len(p.tokens) for p in packs))

        sizes = min(policy.tokens_in_memory, self.pack_tokens), self.pack_tokens
        return min((pack(rows, most, branches=policy.branches) for most in sizes), key=work)
