"""Time a step in a repository of 5,000 files, and exit with 1 if release 0.1 was faster."""

import compileall
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from instant_model import tool_call
from overhead import BY_URL, ROOT, Harness, Run, measure
from targets import report

RELEASE = "030243a"
PACKAGES = [".", "kernels", "skills", "harness_archive", "trainer"]
ROUNDS, STEPS, FILES = 5, 100, 5000
CELLS = {
    "prints": "print({n})",
    "edits a file": "open('package1/module1.py', 'a').write('# {n}')",
}


def harness(source: Path, cell: str, files: int) -> Harness:
    path = ":".join(str(source / each) for each in PACKAGES)
    command = ["env", f"PYTHONPATH={path}", sys.executable, "-P", "-m", "prime", "run", "Count."]
    return Harness(
        [*command, *BY_URL], lambda n, _: tool_call(n, "python", code=cell.format(n=n)), files
    )


def main(files: int) -> int:
    median, targets = statistics.median, []
    print("| A cell that | Version | First step, s | Later steps, ms |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=ROOT / ".venv") as released:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=released, check=True)
        compileall.compile_dir(released, quiet=1)
        sources = {"0.1": Path(released), "this": ROOT}
        for does, cell in CELLS.items():
            runs: dict[str, list[Run]] = {name: [] for name in sources}
            for _ in range(ROUNDS):  # in turns, so that a slow spell of the machine hits both alike
                for name, source in sources.items():
                    runs[name].append(measure(harness(source, cell, files), STEPS))
            step = {name: median(median(run.steps) for run in runs[name]) for name in sources}
            for name in sources:
                first = median(run.steps[0] for run in runs[name]) / 1000
                print(f"| {does} | {name} | {first:.2f} | {step[name]:.1f} |")
            targets.append((f"A step that {does}, over 0.1's", step["this"] / step["0.1"], 1.2))
    return report(targets)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else FILES))
