"""Measure each kind of large input at two sizes, ten times apart. A missed target exits with 1."""

import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from instant_model import InstantModel, Json, tool_call
from overhead import make_repository
from targets import report

import tui
from prime.store.database import Database

MIB = 1024**2
STEPS = 15
WINDOW = 128_000
VARIABLES = {
    "a list of a million dicts": "big = [{{'id': n, 'name': str(n)}} for n in range({size})]",
    "a DataFrame of 80 MB": (
        "import numpy as np, pandas as pd\nbig = pd.DataFrame(np.random.rand({size}, 10))\nbig"
    ),
}
PEAK = "import resource; print('peak', resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"


@dataclass(frozen=True)
class Figure:
    """A figure holds one measurement at both sizes, and the most that their ratio may be."""

    name: str
    small: float
    large: float
    most: float


class Folder:
    """A folder is a workspace with its own home, where `prime run` talks to an instant model."""

    def __init__(self, files: int = 0) -> None:
        self._temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.path = Path(self._temporary.name).resolve()
        self.home = self.path / "home"
        self.work = make_repository(self.path / "work", files)

    def run(self, *words: str, cells: tuple[str, ...] = (), stdin: str = "") -> "Run":
        bodies = []

        def reply(number: int, body: bytes) -> Json:
            bodies.append(body)
            if number > len(cells):
                return {"content": "Done."}
            return tool_call(number, "python", code=cells[number - 1])

        model = InstantModel(reply, requests=sys.maxsize)
        variables = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.path),
            "PRIME_HOME": str(self.home),
            "PRIME_CONTEXT_WINDOW": str(WINDOW),
        }
        flags = ["--model", "openai/scripted", "--base-url", model.url, "--no-learn"]
        started = time.perf_counter()
        ended = subprocess.run(
            [sys.executable, "-m", "prime", "run", *words, *flags],
            cwd=self.work,
            env=variables,
            input=stdin,
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - started
        model.shutdown()
        if "Traceback" in ended.stderr:
            sys.exit(ended.stderr)
        steps = [b - a for a, b in zip(model.arrivals, model.arrivals[1:], strict=False)]
        return Run(ended.returncode, ended.stderr, seconds, steps, bodies)

    def log_bytes(self) -> int:
        Database(self.home).close()  # which folds SQLite's write-ahead log into the file
        return (self.home / "log.db").stat().st_size


@dataclass(frozen=True)
class Run:
    """A run holds what one `prime run` did."""

    status: int
    errors: str
    seconds: float
    steps: list[float]  # seconds from each request to the next
    requests: list[bytes]

    def expect(self, status: int) -> "Run":
        if self.status != status:
            sys.exit(f"prime exited with {self.status}, and not with {status}:\n{self.errors}")
        return self


def compare(
    measure: Callable[[int], list[float]], sizes: tuple[int, int], limits: dict[str, float]
) -> Iterator[Figure]:
    results = zip(limits.items(), *map(measure, sizes), strict=True)
    return (Figure(name, small, large, most) for (name, most), small, large in results)


def long_message(characters: int) -> list[float]:
    folder = Folder()
    first = folder.run("-", stdin="word " * (characters // 5)).expect(0)
    second = folder.run("hi", "--continue").expect(0)
    return [first.seconds, second.seconds, len(second.requests[-1]) / 1000]


def paste(characters: int) -> list[float]:
    """Time a paste until the TUI holds it or refuses it, and shows the key that follows."""
    model = InstantModel(lambda *_: {"content": "Done."}, requests=sys.maxsize)
    text = ("x" * 99 + "\n") * (characters // 100)
    words = ["-m", "prime", "--model", "scripted", "--base-url", model.url]
    with tui.fresh_folder() as folder, tui.terminal(folder, *words) as screen:
        screen.time("", "/ commands")
        screen.idle(1)
        # From a thread, as the TUI stops reading while nobody reads what it draws.
        keys = f"\x1b[200~{text}\x1b[201~{tui.KEYS[0]}"
        threading.Thread(target=screen.time, args=[keys, ""], daemon=True).start()
        seconds = screen.time("", tui.KEYS[0])
    model.shutdown()
    return [seconds]


def sparse_file(path: Path, size: int) -> None:
    with path.open("wb") as file:
        file.truncate(size)


def huge_files(size: int) -> list[float]:
    folder = Folder()
    sparse_file(folder.path / "huge", size)
    refused = folder.run("Count.", "--input", f"data={folder.path}/huge").expect(2)
    sparse_file(folder.work / ".mcp.json", size)
    folder.run("Count.").expect(0)
    folder.home.joinpath("mcp.json").hardlink_to(folder.path / "huge")
    return [refused.seconds, folder.run("Count.").expect(0).seconds]


def later_steps(cell: str, size: int) -> list[float]:
    prints = [f"print({number})" for number in range(STEPS)]
    run = Folder().run("Count.", cells=(cell.format(size=size), *prints, PEAK)).expect(0)
    peak = int(run.requests[-1].rpartition(b"peak ")[2].partition(b"\\")[0].partition(b'"')[0])
    return [statistics.median(run.steps[2:]) * 1000, sum(run.steps[:2]), peak / 1024]


def workspace(files: int) -> list[float]:
    folder = Folder(files)
    cells = ("print(1)", "print(2)")
    first = folder.run("Count.", cells=cells).expect(0)
    second = folder.run("Count.", cells=cells).expect(0)
    return [folder.log_bytes() / 1000, first.steps[0], second.steps[0]]


def sorted_frame(rows: int) -> list[float]:
    folder = Folder()
    make = f"import numpy as np, pandas as pd\ndf = pd.DataFrame(np.random.rand({rows}, 8))"
    sorts = [f"df = df.sort_values({column})" for column in range(8)]
    folder.run("Sort.", cells=(make, *sorts)).expect(0)
    files = (path for path in folder.home.rglob("*") if "snapshots" in path.parts)
    return [sum(path.stat().st_size for path in files) / MIB]


def figures() -> Iterator[Figure]:
    yield from compare(
        long_message,
        (600_000, 6_000_000),
        {
            "A message of 6 MB, s": 3,
            "The message after it, s": 2,
            "The request for that message, kB": 1.1,
        },
    )
    yield from compare(paste, (2_000_000, 20_000_000), {"A paste of 20 MB in the TUI, s": 10})
    yield from compare(
        huge_files,
        (3 * 1024**3, 30 * 1024**3),
        {"Refusing an `--input` of 30 GiB, s": 2, "A run with an `mcp.json` of 30 GiB, s": 2},
    )
    for name, cell in VARIABLES.items():
        yield from compare(
            lambda size, cell=cell: later_steps(cell, size),
            (100_000, 1_000_000),
            {
                f"A step after {name}, ms": 2,
                f"Making and saving {name}, s": 12,
                f"The kernel's peak with {name}, MiB": 6,
            },
        )
    yield from compare(
        workspace,
        (5_000, 49_000),
        {
            "The log of two sessions among 49,000 files, kB": 1.2,
            "The first session's first step there, s": 12,
            "The second session's first step there, s": 10,
        },
    )
    yield from compare(
        sorted_frame, (50_000, 500_000), {"Snapshots of a 32 MB DataFrame sorted 8 times, MiB": 11}
    )


def main() -> int:
    targets = []
    print("| | At a tenth of that size | At that size |\n|---|---|---|")
    for each in figures():
        print(f"| {each.name} | {each.small:,.4g} | {each.large:,.4g} |", flush=True)
        name = each.name.rpartition(",")[0]
        targets.append((f"{name}, over a tenth of that size", each.large / each.small, each.most))
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
