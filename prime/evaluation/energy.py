"""This module shares out among rollouts the energy that CPUs and NVIDIA GPUs report."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

Counter = tuple[Callable[[], float], float]  # reads joules, and wraps round at so many


@dataclass(eq=False)
class EnergyShare:
    """A share holds the energy that one rollout has used, or None if nothing measures it."""

    joules: float | None


class EnergyMeter:
    """The meter reads energy counters, and divides their increase among running rollouts."""

    def __init__(self, counters: list[Counter]) -> None:
        self._counters = counters
        self._last = [read() for read, _ in counters]
        self._running: list[EnergyShare] = []

    @contextlib.contextmanager
    def share(self) -> Iterator[EnergyShare]:
        """Measure the block's energy. Rollouts that run at the same time split it evenly."""
        self._distribute()
        share = EnergyShare(0 if self._counters else None)
        self._running.append(share)
        try:
            yield share
        finally:
            self._distribute()
            self._running.remove(share)

    def _distribute(self) -> None:
        """Divide what was used since the last reading among the shares that are running."""
        for index, (read, wrap_at) in enumerate(self._counters):
            now = read()
            used = (now - self._last[index]) % wrap_at
            self._last[index] = now
            for share in self._running:
                share.joules = (share.joules or 0) + used / len(self._running)


def processors(folder: Path = Path("/sys/class/powercap")) -> list[Counter]:
    """Return the counters of RAPL's CPU packages, which most systems let only root read."""

    def reader(file: Path) -> Callable[[], float]:
        return lambda: int(file.read_text()) / 1e6

    counters = []
    for zone in sorted(folder.glob("intel-rapl:*")):
        with contextlib.suppress(OSError):
            if (zone / "name").read_text().startswith("package"):
                read = reader(zone / "energy_uj")
                read()  # It raises if this user may not read the counter.
                counters.append((read, reader(zone / "max_energy_range_uj")()))
    return counters


def cards() -> list[Counter]:
    """Return the counters of the NVIDIA GPUs that have one."""
    import pynvml

    def reader(index: int) -> Callable[[], float]:
        card = pynvml.nvmlDeviceGetHandleByIndex(index)
        return lambda: float(pynvml.nvmlDeviceGetTotalEnergyConsumption(card)) / 1e3

    try:
        pynvml.nvmlInit()
        readers = [reader(index) for index in range(pynvml.nvmlDeviceGetCount())]
        return [(read, float("inf")) for read in readers if read()]
    except pynvml.NVMLError:  # no driver, or a card without the counter
        return []
