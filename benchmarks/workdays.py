"""Simulate a working week on Reasoning Gym's tasks, and see what the nights add to skills.

Each of five days brings one new task of each dataset, whose feedback is only a score. On the next
nights Prime evolves and trains. It is tested on tasks that no gate or learning has seen.
"""

import argparse
import dataclasses
import sys
import tempfile
from pathlib import Path

from arms import GYM, MODEL, Arm, gain, gain_text, gym_tasks, percent

from prime_archive.suites import load_suite
from prime_archive.tasks import Task

DAYS = 5
SEALED = 12  # tasks of each dataset
VALIDATION = 2
RETRIES = 4
NIGHTS = ("evolve", 150), ("train", 1200)  # with their rollouts
PRACTISED = "arithmetic", "reversal"  # the families of `basics` that resemble a dataset
EVERYDAY = 80  # tasks


def share(tasks: list[Task], split: str, start: int, count: int) -> list[Task]:
    """Return `count` of each dataset's tasks in the split, beginning at `start`."""
    own = ([task for task in tasks if (task.family, task.split) == (name, split)] for name in GYM)
    return [task for each in own for task in each[start : start + count]]


def main(options: argparse.Namespace) -> bool:
    """Run the week and print its table. Return whether a night's change has added to skills."""
    arm = Arm(options.home.resolve(), model=options.model, max_steps=1, hinted_retries=RETRIES)
    tasks = gym_tasks()
    held_out = arm.suite("held-out", [task for task in tasks if task.split == "test"])
    for day in range(DAYS):
        work = arm.suite(f"day-{day}", share(tasks, "train", day, 1))
        arm.prime(f"day-{day}", "eval", work, "--learn", f"--learn-jobs={len(GYM)}", "--resume")
    skills = scores = arm.test("skills", held_out)
    print(f"| After | {len(skills)} held-out tasks | Gain (95%) | Verdict |\n|---|---|---|---|")
    print(f"| Five days of skills | {percent(skills)} | | |")
    sealed = [dataclasses.replace(x, split="test") for x in share(tasks, "train", DAYS, SEALED)]
    known = share(tasks, "train", 0, DAYS) + share(tasks, "dev", 0, VALIDATION)
    suite = arm.suite("nights", known + sealed)
    for number, (job, rollouts) in enumerate(NIGHTS, 1):
        words = job, suite, "--seed=0", "--jobs=64", f"--max-rollouts={rollouts}"
        *_, night = arm.prime(f"night-{number}", *words)
        if job == "train" and "budget ran out" in night["verdict"]:
            night = arm.gate("gate", night["variant"], suite)  # as the run advises
        if night["promoted"]:
            scores = arm.test(f"after-night-{number}", held_out)
        cells = f"`prime {job}`", percent(scores), gain_text(skills, scores), night["verdict"]
        print(f"| {' | '.join(cells)} |", flush=True)
    _print_everyday(arm)
    return gain(skills, scores)[1] > 0


def _print_everyday(arm: Arm) -> None:
    """Compare the root with the active variant, on new tasks of kinds that were not practised."""
    tasks = [x for x in load_suite("basics:week").tasks if x.family not in PRACTISED][:EVERYDAY]
    suite = arm.suite("everyday", [dataclasses.replace(x, split="test") for x in tasks])
    before, after = arm.test("root", suite, "--variant=root"), arm.test("active", suite)
    change = f"{percent(before)} before, {percent(after)} after, {gain_text(before, after)}"
    print(f"On {len(before)} everyday tasks: {change}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--model", default=MODEL)
        parser.add_argument("--home", type=Path, default=Path(temporary), help="to go on from")
        sys.exit(not main(parser.parse_args()))
