"""Simulate a working week on a real small model, with skills, evolution and training all on.

Each day brings one new task of each family, with feedback. One night Prime evolves, and another it
trains. Every morning it is tested on tasks that nothing learns from, and that no gate has seen.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from prime_archive.suites import load_suite
from prime_archive.tasks import Task

DAYS, NIGHTS = 5, {3: "evolve", 4: "train"}
HELD_OUT, SEALED, VALIDATION = 4, 3, 1  # tasks of each family
SEARCH_ROLLOUTS = 110
HINTED_RETRIES = {"evolve": 8, "train": 6}  # The published figures were measured with so many.
WEIGHTS = "HuggingFaceTB/SmolLM2-360M-Instruct"
_LIMITS = {"temperature": 0, "max_reply_tokens": 120, "max_steps": 2, "cell_timeout": 10}


class Week:
    """A week runs its days, nights and morning tests in one folder, and can be resumed."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self._folder, self._tasks = folder, load_suite("house").tasks
        settings = _LIMITS | {"home": folder / "home", "model": options.model, "sandbox": "strict"}
        if options.base_url:
            settings |= {"base_url": options.base_url, "train_model": options.weights}
        self._variables = {f"PRIME_{name.upper()}": str(value) for name, value in settings.items()}
        self._tested = 0  # tokens, which are no part of the work's cost

    def prime(self, note: str, *words: str, **variables: str) -> list[dict]:
        """Run a command, unless its output is kept already, and return that output."""
        if not (file := self._folder / f"{note}.jsonl").exists():
            command = [sys.executable, "-P", "-m", "prime", *words, "--json"]
            given = os.environ | self._variables | variables
            file.write_bytes(subprocess.check_output(command, env=given, cwd=self._folder))
        return [json.loads(line) for line in file.read_text().splitlines()]

    def share(self, split: str, start: int, count: int) -> list[Task]:
        """Return `count` of each family's tasks in the split, beginning at `start`."""
        families = dict.fromkeys(task.family for task in self._tasks)
        own = ([t for t in self._tasks if (t.family, t.split) == (x, split)] for x in families)
        return [task for tasks in own for task in tasks[start : start + count]]

    def suite(self, name: str, tasks: list[Task]) -> str:
        file = self._folder / f"{name}.suite.jsonl"
        file.write_text("\n".join(json.dumps(dataclasses.asdict(task)) for task in tasks))
        return str(file)

    def work(self, day: int) -> None:
        self.prime(
            f"day-{day}",
            "eval",
            self.suite(f"day-{day}", self.share("train", day - 1, 1)),
            "--learn",
        )

    def night(self, day: int) -> str:
        """Evolve or train, with sealed tasks that no other night has, and return the result."""
        job, sealed = NIGHTS[day], HELD_OUT + SEALED * list(NIGHTS).index(day)
        tasks = self.share("train", 0, day) + self.share("dev", 0, VALIDATION)
        suite = self.suite(job, tasks + self.share("test", sealed, SEALED))
        words = [suite, f"--max-rollouts={SEARCH_ROLLOUTS}"] if job == "evolve" else []
        variables = {"PRIME_TRAIN_SUITE": suite, "PRIME_HINTED_RETRIES": str(HINTED_RETRIES[job])}
        *_, result = self.prime(job, job, *words, "--seed=0", "--jobs=8", **variables)
        return f"{job}: {'promoted' if result.get('promoted') else 'not promoted'}"

    def morning(self, day: int, news: str) -> dict:
        suite = self.suite("held-out", self.share("test", 0, HELD_OUT))
        *outcomes, result = self.prime(f"test-{day}", "eval", suite, "--jobs=8")
        if result["unscored"]:
            sys.exit(f"{result['unscored']} tasks could not be tried.")
        self._tested += sum(each["tokens"] for each in outcomes)
        spent = sum(
            x["input_tokens"] + x["output_tokens"] for x in self.prime(f"usage-{day}", "usage")
        )
        skills = len(self.prime(f"skills-{day}", "skills", "list"))
        row = {"day": day, "success": result["score"], "skills": skills}
        print(row := row | {"tokens": spent - self._tested, "night": news}, flush=True)
        return row


def plot(rows: list[dict], file: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    figure, panels = plt.subplots(1, 3, figsize=(10, 3))
    series = {
        "Held-out tasks passed, %": [100 * row["success"] for row in rows],
        "Skills in the library": [row["skills"] for row in rows],
        "Tokens so far, thousands": [row["tokens"] / 1000 for row in rows],
    }
    for panel, (title, values) in zip(panels, series.items(), strict=True):
        panel.plot([row["day"] for row in rows], values, "o-", clip_on=False)
        panel.set(title=title, xlabel="Days worked", xticks=range(DAYS + 1), ylim=(0, None))
    panels[0].set_ylim(0, 100)
    for row in (row for row in rows if row["night"]):
        label = row["night"].replace(" ", "\n", 1)
        panels[0].text(row["day"], 3, label, rotation=90, ha="center", size=8, color="grey")
    figure.tight_layout()
    figure.savefig(file, metadata={"Date": None})


def main(options: argparse.Namespace, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    week = Week(options, folder.resolve())
    rows = [week.morning(0, "")]
    for day in range(1, DAYS + 1):
        week.work(day)
        rows.append(week.morning(day, week.night(day) if day in NIGHTS else ""))
    plot(rows, options.plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=f"local/{WEIGHTS}")
    parser.add_argument("--base-url", help="of the server that has the model")
    parser.add_argument("--weights", default=WEIGHTS, help="that the server's model was made from")
    parser.add_argument("--folder", type=Path, help="to keep the home in, and to go on from")
    parser.add_argument("--plot", type=Path, default=Path("workdays.svg"))
    with tempfile.TemporaryDirectory() as temporary:
        main(given := parser.parse_args(), given.folder or Path(temporary))
