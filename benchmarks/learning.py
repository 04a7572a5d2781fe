"""Measure what a real model learns, from an empty library to a test on unseen tasks.

It exits with 1 if the house suite's target is missed.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from prime_archive.statistics import paired_gain
from prime_archive.suites import load_suite
from prime_archive.tasks import Task
from prime_skills.words import rank

Outcomes = dict[str, dict]
TARGET = 0.25


def evaluate(options: argparse.Namespace, suite: str, split: str, *flags: str) -> Outcomes:
    command = [sys.executable, "-P", "-m", "prime", "eval", suite, "--split", split, "--json"]
    command += ["--model", options.model, "--max-steps", "2", "--cell-timeout", "10", "--jobs", "2"]
    command += ["--base-url", options.base_url] if options.base_url else []
    lines = subprocess.run(
        [*command, *flags], stdout=subprocess.PIPE, check=True
    ).stdout.splitlines()
    *outcomes, result = map(json.loads, lines)
    if result["unscored"]:
        sys.exit(f"{result['unscored']} tasks could not be tried.")
    print(f"{split} {' '.join(flags)}: {result['score']:.0%}", file=sys.stderr)
    return {each["id"]: each for each in outcomes}


def with_pasted_feedback(tests: list[Task], past: list[tuple[Task, str]]) -> list[Task]:
    """Return the baseline's tasks, each with the feedback on the most similar one that failed."""
    prompts = [task.prompt for task, _ in past]
    notes = [next((past[at][1] for at in rank(task.prompt, prompts)), "") for task in tests]
    return [
        dataclasses.replace(task, prompt=f"{task.prompt}\n{note}".strip())
        for task, note in zip(tests, notes, strict=True)
    ]


def plot(rounds: dict[str, list[float]], size: int, finals: dict[str, float], file: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    figure, (curve, bars) = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, width_ratios=[3, 2])
    colours = {"Learning off": "grey", "Pasted feedback": "tab:orange", "Learning": "tab:blue"}
    for name, scores in rounds.items():
        seen = range(0, size * len(scores), size)
        curve.plot(seen, [100 * each for each in scores], "o-", label=name, color=colours[name])
        curve.set_xticks(seen)
    curve.set(
        xlabel="Tasks seen before", ylabel="Score, %", ylim=(0, 105), title=f"The next {size} tasks"
    )
    curve.legend(frameon=False)
    heights = [100 * each for each in finals.values()]
    bars.bar_label(
        bars.bar(
            [n.replace(" ", "\n") for n in finals], heights, color=[colours[n] for n in finals]
        ),
        fmt="%.0f",
    )
    bars.set_title("Unseen tasks, afterwards")
    figure.tight_layout()
    figure.savefig(file, metadata={"Date": None})


def main(options: argparse.Namespace, folder: Path) -> int:
    os.environ |= {"PRIME_HOME": str(options.home or folder / "home"), "PRIME_TEMPERATURE": "0"}
    os.environ["PRIME_MAX_REPLY_TOKENS"] = "120"
    suite, split = options.suite, options.split
    train, tests = ([t for t in load_suite(suite).tasks if t.split == s] for s in ("train", split))
    taught = evaluate(options, suite, "train", "--learn")
    runs = {"Learning": evaluate(options, suite, split)}
    runs["Learning off"] = evaluate(options, suite, split, "--no-skills")
    untaught = evaluate(options, suite, "train", "--no-skills")
    if past := [(t, said) for t in train if (said := untaught[t.id]["feedback"])]:
        lines = (json.dumps(dataclasses.asdict(t)) for t in with_pasted_feedback(tests, past))
        (pasted := folder / "pasted.jsonl").write_text("\n".join(lines))
        runs["Pasted feedback"] = evaluate(options, str(pasted), split, "--no-skills")
    names = [name for name in ("Learning off", "Pasted feedback", "Learning") if name in runs]

    def scores(run: Outcomes, tasks: list[Task]) -> list[float]:
        return [run[task.id]["score"] for task in tasks]

    families = {
        name: [t for t in tests if t.family == name]
        for name in dict.fromkeys(t.family for t in tests)
    }
    print(f"| Family | Tasks | {' | '.join(names)} |\n|---|---|{'---|' * len(names)}")
    for family, tasks in (*families.items(), ("All", tests)):
        means = " | ".join(f"{fmean(scores(runs[name], tasks)):.0%}" for name in names)
        print(f"| {family} | {len(tasks)} | {means} |")
    gains = {
        n: paired_gain(scores(runs[n], tests), scores(runs["Learning"], tests)) for n in names[:-1]
    }
    for name, gain in gains.items():
        points = [f"{100 * each:+.0f}" for each in gain]
        print(
            f"\nLearning over {name.lower()}: {points[0]} points (95%: {points[1]} to {points[2]})."
        )
    size = len(families)
    rounds = {
        name: [fmean(scores(run, train[at : at + size])) for at in range(0, len(train), size)]
        for name, run in (("Learning off", untaught), ("Learning", taught))
    }
    plot(rounds, size, {name: fmean(scores(runs[name], tests)) for name in names}, options.plot)
    gain, least, _ = gains["Learning off"]
    return int(suite == "house" and not (gain >= TARGET and least > 0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", default="house")
    parser.add_argument("--split", default="test", help="tune on dev, and never on test")
    parser.add_argument("--model", default="local/HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--base-url")
    parser.add_argument(
        "--home", type=Path, help="an empty folder, to keep the library and logs in"
    )
    parser.add_argument("--plot", type=Path, default=Path("learning.svg"))
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(parser.parse_args(), Path(temporary)))
