"""Training is data-parallel: each process of an `accelerate launch` holds the whole model."""

from collections.abc import Collection

import torch
from accelerate import PartialState

from prime_trainer.packing import share
from prime_trainer.rows import TokenRow


class ProcessGroup:
    """The group shares rows among the trainer's processes, if several, and sums their results."""

    def __init__(self) -> None:
        self._state = PartialState(cpu=not torch.cuda.is_available())  # picks this one's GPU
        self._state.wait_for_everyone()  # also has NCCL take its memory while there is some
        self.leads: bool = self._state.is_main_process
        self._size: int = self._state.num_processes

    def own(self, rows: list[TokenRow]) -> list[TokenRow]:
        """Return this process's share of the rows."""
        return share(rows, self._size)[self._state.process_index]

    def total(self, *figures: float) -> list[float]:
        """Sum each figure over all processes."""
        if self._size == 1:
            return list(figures)
        summed = torch.tensor(figures, dtype=torch.float64, device=self._state.device)
        torch.distributed.all_reduce(summed)
        return list(summed.tolist())

    def pool_gradients(self, weights: Collection[torch.Tensor], own_share: float) -> None:
        """Set the gradients to their sum over all processes, each weighted by its `own_share`.

        This is done once a step and in one message, as processes differ in how many passes they
        make.
        """
        if self._size > 1:
            parts = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
            flat = torch.nn.utils.parameters_to_vector(parts) * own_share
            torch.distributed.all_reduce(flat)
            for weight, part in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
                weight.grad = part.view_as(weight)

    def close(self) -> None:
        self._state.destroy_process_group()
