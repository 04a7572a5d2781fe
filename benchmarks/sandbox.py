"""Measure what the sandbox adds to a step and to the start. A missed target exits with 1."""

import statistics
import sys

from overhead import BY_URL, Run, measure, prime
from targets import report

ROUNDS, STEPS = 7, 200
SANDBOXES = ["off", "workspace", "strict"]


def main() -> int:
    runs: dict[str, list[Run]] = {name: [] for name in SANDBOXES}
    for _ in range(ROUNDS):  # in turns, so that a slow spell of the machine hits all alike
        for name in SANDBOXES:
            runs[name].append(measure(prime(*BY_URL, "--no-learn", "--sandbox", name), STEPS))
    median = statistics.median
    step = {name: median(median(run.steps) for run in runs[name]) for name in SANDBOXES}
    print("| Sandbox | Start, s | Step, ms |\n|---|---|---|")
    for name in SANDBOXES:
        print(f"| `{name}` | {median(run.start for run in runs[name]):.2f} | {step[name]:.1f} |")
    return report(
        [
            (f"A step under `{name}` over `off`", step[name] / step["off"], 1.1)
            for name in SANDBOXES[1:]
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
