"""Run 1,000 subagents that each keep a variable, and time one's start beside an ipykernel's."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from instant_model import InstantModel, Json, tool_call
from jupyter_client.manager import KernelManager
from targets import report

COUNT, STARTS = 1000, 21

PARENT = f"""
import json, time
starts = []
for _ in range({STARTS}):
    begun = time.time()
    starts.append(spawn("[clock]").result() - begun)
begun = time.time()
crowd = [spawn("[keep]", inputs={{"n": n}}) for n in range({COUNT})]
for agent in crowd: agent.result()
spawned = time.time()
for agent in crowd: agent.send("[tell]")
wrong = sum(agent.result() != [n] * 100 for n, agent in enumerate(crowd))
done(json.dumps([starts, wrong, spawned - begun, time.time() - spawned]))
"""
CELLS = {
    b"[tell]": "done(mine)",
    b"[keep]": "mine = [n] * 100; del n; done()",
    b"[clock]": "import time; done(time.time())",
    b"[lead]": PARENT,
}


def reply(n: int, body: bytes) -> Json:
    return tool_call(n, "python", code=next(code for word, code in CELLS.items() if word in body))


def fresh_start(folder: str) -> float:
    """Return the seconds from asking for a plain ipykernel to the running of its first cell."""
    manager = KernelManager(transport="ipc", ip=f"{folder}/kernel")
    begun = time.time()
    manager.start_kernel()
    client = manager.client()
    client.start_channels(hb=False)
    client.execute("import time; t = time.time()", user_expressions={"t": "t"})
    reached = client.get_shell_msg(timeout=60)["content"]["user_expressions"]["t"]
    client.stop_channels()
    manager.shutdown_kernel(now=True)
    return float(reached["data"]["text/plain"]) - begun


def memory(host: psutil.Process) -> float:
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [host, *host.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += member.memory_full_info().pss
    return total / 2**20


def main() -> int:
    model, peak = InstantModel(reply, 10 * COUNT), 0.0
    with tempfile.TemporaryDirectory() as folder:
        fresh = statistics.median(fresh_start(folder) for _ in range(7))
        Path(folder, "work").mkdir()
        host = psutil.Popen(
            [sys.executable, "-m", "prime", "run", "[lead]", "--base-url", model.url],
            cwd=f"{folder}/work",
            env={"PATH": os.environ["PATH"], "PRIME_HOME": f"{folder}/home"},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        while host.poll() is None:
            time.sleep(1)
            if len(model.arrivals) > STARTS + 1:  # looking would slow the starts that are timed
                peak = max(peak, memory(host))
        starts, wrong, spawning, waking = json.loads(host.stdout.read())
    forked = statistics.median(starts)
    print(f"To the first cell: a subagent {forked * 1000:.0f} ms, ipykernel {fresh * 1000:.0f} ms")
    print(f"{COUNT:,} subagents: {spawning:.0f} s to spawn and answer, {waking:.0f} s to wake")
    return report(
        [
            ("A subagent's start over a fresh ipykernel's", forked / fresh, 0.2),
            ("Peak MiB of all processes", peak, 2048),
            ("Subagents that forgot their variable", wrong, 0),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
