"""Measure how often a model answers a one-line question about a file exactly.

Cells run in the sandbox. Run it as:

python benchmarks/file_questions.py MODEL [train|test] [short|full]
"""

import asyncio
import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import prime


async def main(model: str, split: str = "test", prompt: str = "auto") -> None:
    lines = Path(__file__).with_suffix(".jsonl").read_text().splitlines()
    tasks = [task for task in map(json.loads, lines) if task["split"] == split]
    settings = {"model": model, "prompt": prompt, "temperature": 0, "max_reply_tokens": 200}
    passed, started = 0, time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PRIME_HOME"] = f"{scratch}/home"
        async with contextlib.AsyncExitStack() as sessions:  # held open, so the engine loads once
            for task in tasks:
                workspace = Path(scratch, task["id"])
                workspace.mkdir()
                for name, text in task["files"].items():
                    (workspace / name).write_text(text)
                client = prime.Client(workspace, sandbox="strict", max_steps=3, **settings)
                session = await sessions.enter_async_context(client.open())
                result = await session.run(task["prompt"])
                if result.status == "error":
                    sys.exit(result.reason)
                right = (result.answer or "").strip() == task["answer"]
                passed += right
                print(task["id"], "pass" if right else "FAIL", result.status, repr(result.answer))
    print(f"{passed} of {len(tasks)} in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
