"""The energy that this machine's processors and NVIDIA cards report, shared among rollouts."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

Counter = tuple[Callable[[], float], float]  # reads joules, and wraps round at so many


@dataclass(eq=False)
class EnergyShare:
    joules: float | None


class EnergyMeter:
    def __init__(self, counters: list[Counter]) -> None:
        self._counters = counters
        self._last = [read() for read, _ in counters]
        self._running: list[EnergyShare] = []

    @contextlib.contextmanager
    def share(self) -> Iterator[EnergyShare]:
        """Rollouts that run at the same time split what is used evenly."""
        self._settle()
        self._running.append(share := EnergyShare(0 if self._counters else None))
        try:
            yield share
        finally:
            self._settle()
            self._running.remove(share)

    def _settle(self) -> None:
        for at, (read, most) in enumerate(self._counters):
            used, self._last[at] = ((now := read()) - self._last[at]) % most, now
            for share in self._running:
                share.joules = (share.joules or 0) + used / len(self._running)


def processors(folder: Path = Path("/sys/class/powercap")) -> list[Counter]:
    """RAPL's packages, which most systems let only root read."""

    def reader(file: Path) -> Callable[[], float]:
        return lambda: int(file.read_text()) / 1e6

    counters = []
    for zone in sorted(folder.glob("intel-rapl:*")):
        with contextlib.suppress(OSError):
            if (zone / "name").read_text().startswith("package"):
                (read := reader(zone / "energy_uj"))()
                counters.append((read, reader(zone / "max_energy_range_uj")()))
    return counters


def cards() -> list[Counter]:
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
