"""Run 10,000 steps in an 8k window. Each changes a variable and prints, and some write a file."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from instant_model import InstantModel, Json, tool_call
from targets import report

STEPS, WINDOW = 10_000, 8192


def main() -> int:
    memory: dict[int, float] = {}

    def reply(n: int, _body: bytes) -> Json:
        if n % 1000 == 0:
            memory[n] = host.memory_info().rss / 2**20
        code = f"v{n % 50} = [{n}] * 200\nprint('step {n}:', 'output ' * {n * 37 % 200})"
        if n % 10 == 0:
            code += f"\nprint({n}, file=open('file{n % 200}.txt', 'w'))"
        return tool_call(n, "python", code=code)

    model = InstantModel(reply, STEPS + 1)
    with tempfile.TemporaryDirectory() as folder:
        home, workspace = Path(folder, "home"), Path(folder, "work")
        workspace.mkdir()
        command = [sys.executable, "-m", "prime", "run", "Count.", "--base-url", model.url]
        host = psutil.Popen(
            [*command, "--context-window", str(WINDOW)],
            cwd=workspace,
            env={"PATH": os.environ["PATH"], "PRIME_HOME": str(home)},
            stderr=subprocess.DEVNULL,
        )
        while not model.finished.wait(1):
            if host.poll() is not None:
                sys.exit(f"Prime ended at step {len(model.arrivals)}.")
        host.terminate()
        host.wait()
        disk = sum(path.lstat().st_blocks * 512 for path in home.rglob("*")) / 2**20
    at = model.arrivals
    early, late = at[2000] - at[1000], at[STEPS] - at[STEPS - 1000]  # seconds a thousand: ms each
    print(f"Steps 1,001 to 2,000: {early:.1f} ms each, and the host {memory[2000]:.0f} MiB")
    print(f"Steps 9,001 to 10,000: {late:.1f} ms each, and the host {memory[STEPS]:.0f} MiB")
    print(f"{model.summaries} summaries, and {disk:.0f} MiB on disk")
    return report(
        [
            ("Tokens in the largest request", model.most_tokens, WINDOW),
            ("Time a step, last thousand over second", late / early, 1.2),
            ("Host's memory, last thousand over second", memory[STEPS] / memory[2000], 1.2),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
