"""Measure what a real model's weights learn from each signal. Each arm starts with an empty home.

It exits with 1 if a target is missed. With --homes, an arm that has ended is not run again.
"""

import argparse
import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import psutil

from prime_archive.statistics import paired_gain
from prime_archive.suites import load_suite

Outcomes = dict[str, dict]
TARGET = 0.3
HINTED_RETRIES = 6  # The published figures for training on a suite were measured with so many.
OBJECTIVES = {
    "Default": [],
    "Both": ["rewards", "hints"],
    "Hints": ["hints"],
    "Rewards": ["rewards"],
}
COLUMNS = "Base", "Skills", "Rewards", "Hints", "Both", "Default", "Skills and weights"
UNTRAINED = "reasoning-gym:chain_sum,gcd,spell_backward"
_LIMITS = {"temperature": 0, "max_reply_tokens": 120, "max_steps": 2, "cell_timeout": 10}


class Arm:
    """An arm trains and tests in one way, in a home of its own."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self._name, self._options, self._home = name, options, options.homes / name.lower()
        self._home.mkdir(parents=True, exist_ok=True)

    def prime(self, note: str, *words: str, **more: object) -> list[dict]:
        """Run a command with any more settings, unless its output is kept, and return that."""
        if not (file := self._home / f"{note}.jsonl").exists():
            settings = _LIMITS | more | {"home": self._home, "model": self._options.model}
            variables = {f"PRIME_{name.upper()}": str(value) for name, value in settings.items()}
            command = [sys.executable, "-P", "-m", "prime", *words, "--json", "--jobs", "16"]
            variables["OMP_NUM_THREADS"] = "1"  # the arms run side by side
            done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE)
            done.check_returncode()
            file.write_bytes(done.stdout)
        return [json.loads(line) for line in file.read_text().splitlines()]

    def test(self, note: str, variant: str, *flags: str, suite: str = "house") -> Outcomes:
        words = "eval", suite, "--split", self._options.split, "--variant", variant, "--resume"
        *outcomes, result = self.prime(note, *words, *flags)
        if result["unscored"]:
            sys.exit(f"{self._name}: {result['unscored']} tasks could not be tried.")
        print(f"{self._name}, {note}: {result['score']:.0%}", file=sys.stderr)
        return {each["id"]: each for each in outcomes}

    def weights(self) -> dict[str, tuple[Outcomes, str]]:
        """Train on the suite and test. The default arm takes the gate, and tests the base too."""
        gated = self._name == "Default" and self._options.split == "test"
        checked = sum(task.split != "train" for task in load_suite("house").tasks)
        budget = self._options.rollouts
        flags = [f"--objective={each}" for each in OBJECTIVES[self._name]]
        flags += [f"--max-rollouts={budget + 2 * checked * gated}", *["--no-gate"] * (not gated)]
        words = "train", "house", "--no-skills", "--seed=0", *flags
        [run] = self.prime("train", *words, hinted_retries=HINTED_RETRIES)
        spent = f"{run['rollouts'] - 2 * checked * gated}, {len(run['points'])}"
        found = {self._name: (self.test("after", run["variant"] or "root", "--no-skills"), spent)}
        if self._name == "Default":
            print(f"The gate: {run['verdict']}\n")
            found["Base"] = self.test("before", "root", "--no-skills"), ""
            for name, variant in {
                "Untrained before": "root",
                "Untrained after": run["variant"],
            }.items():
                found[name] = self.test(name, variant, "--no-skills", suite=UNTRAINED), ""
        return found

    def skills(self) -> dict[str, tuple[Outcomes, str]]:
        """Learn skills, and then train on the same rollouts, as if they were a user's sessions."""
        self.prime("learn", "eval", "house", "--split=train", "--learn")
        before = self.test("skills", "root")
        [run] = self.prime("train", "train", "--no-gate", "--seed=0")
        with contextlib.closing(sqlite3.connect(self._home / "log.db")) as log:
            [[rollouts]] = log.execute(
                "SELECT count(*) + sum(tries) FROM episodes LEFT JOIN hints USING (session)"
            )
        after = self.test("weights", run["variant"])
        spent = f"{rollouts}, {len(run['points'])}"
        return {"Skills": (before, f"{rollouts}, 0"), "Skills and weights": (after, spent)}


def gain(before: Outcomes, after: Outcomes, ids: list[str]) -> tuple[float, float, float]:
    return paired_gain(*([run[key]["score"] for key in ids] for run in (before, after)))


def table(runs: dict[str, Outcomes], groups: dict[str, list[str]], gains: list[str]) -> None:
    base = next(iter(runs.values()))
    print(f"| Family | {' | '.join(runs)} |\n|---|{'---|' * len(runs)}")
    for name, ids in groups.items():
        means = (fmean(run[key]["score"] for key in ids) for run in runs.values())
        print(f"| {name} | {' | '.join(f'{each:.0%}' for each in means)} |")
    for name in gains:
        points = ([100 * each for each in gain(base, run, groups[name])] for run in runs.values())
        cells = ["{:+.0f} ({:.0f} to {:.0f})".format(*each) for each in points]
        print(f"| Gain: {name.lower()} | | {' | '.join(cells[1:])} |")


def families(outcomes: Outcomes) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for key in sorted(outcomes):
        found.setdefault(outcomes[key]["family"], []).append(key)
    return found | {"All": sorted(outcomes)}


def main(options: argparse.Namespace) -> int:
    work = [Arm(name, options).weights for name in OBJECTIVES]
    work.insert(1, Arm("Skills", options).skills)
    with ThreadPoolExecutor(psutil.cpu_count(logical=False)) as pool:
        found = {k: v for each in pool.map(lambda arm: arm(), work) for k, v in each.items()}
    runs = {name: found[name][0] for name in COLUMNS}
    groups = families(runs["Base"])
    groups["With a rule"] = [key for key in groups["All"] if key not in groups["largest"]]
    table(runs, groups, targets := ["All", "With a rule"])
    print(f"| Rollouts, steps | {' | '.join(found[name][1] for name in COLUMNS)} |\n")
    others = {name: found[name][0] for name in ("Untrained before", "Untrained after")}
    table(others, families(others["Untrained before"]), ["All"])
    gains = [gain(runs["Base"], runs["Default"], groups[name]) for name in targets]
    return int(not all(mean >= TARGET and least > 0 for mean, least, _ in gains))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--model", default="local/HuggingFaceTB/SmolLM2-360M-Instruct")
        parser.add_argument("--rollouts", type=int, default=200, help="that each arm learns from")
        parser.add_argument("--split", default="test", help="tune on dev, and never on test")
        parser.add_argument("--homes", type=Path, default=Path(temporary), help="to keep them in")
        sys.exit(main(parser.parse_args()))
