"""Run 100 of a team's sessions at once: on one worker, on three, and on three that are killed.

It starts its own PostgreSQL, and exits with 1 if a message is lost, or if a cell or a schedule
runs twice.
"""

import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2
from instant_model import InstantModel, Json, tool_call
from targets import report

from prime.store.database import Database
from prime.store.schema import schedules
from prime.store.store import Store

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support.postgres import postgres
from support.serving import free_port

SESSIONS, TURNS, JOBS = 100, 2, 8
MODEL_SECONDS, KILL_SECONDS, PATIENCE_SECONDS = 2, 12, 900
PRIME, TOKEN = [sys.executable, "-m", "prime"], "benchmark"


def reply(number: int, body: bytes) -> Json:
    """Answer each task with one cell that leaves a mark of its own."""
    time.sleep(MODEL_SECONDS)
    messages = json.loads(body)["messages"]
    tasks = sum(each["role"] == "user" and "Task" in each["content"] for each in messages)
    if tasks <= sum("tool_calls" in each for each in messages):
        return {"content": "Done."}
    return tool_call(number, "python", code=f"open('marks', 'a').write('{time.time_ns()} ')")


def measure(url: str, workers: int, *, kills: bool) -> dict[str, float]:
    model, port, chance = InstantModel(reply, 10**9), free_port(), random.Random(0)
    model.handle_error = lambda *_: None  # type: ignore[method-assign]
    with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as stack:
        own = {"HOME": home, "DATABASE_URL": url, "TOKEN": TOKEN, "MODEL": "openai/scripted"}
        own |= {"BASE_URL": model.url, "LEARN": "off", "WORKER_SILENCE": "15"}
        variables = os.environ | {f"PRIME_{name}": value for name, value in own.items()}

        def start(*words: str) -> subprocess.Popen[bytes]:
            process = stack.enter_context(subprocess.Popen([*PRIME, *words], env=variables))
            stack.callback(process.kill)
            return process

        start("serve", f"--port={port}")
        running = [start("worker", f"--jobs={JOBS}") for _ in range(workers)]
        store = Store(stack.enter_context(contextlib.closing(Database(Path(home), url))))
        http = httpx2.Client(base_url=f"http://127.0.0.1:{port}/v1", headers={"x-api-key": TOKEN})
        time.sleep(10)  # for all to start
        began = killed_at = time.monotonic()
        sessions = [http.post("sessions", json={}).json()["id"] for _ in range(SESSIONS)]
        for session in sessions:
            for turn in range(TURNS):
                http.post(
                    f"sessions/{session}/messages", json={"text": f"Task {turn}", "queue": True}
                )
        http.post("schedules", json={"cron": "0 0 1 1 *", "task": "Hello"})
        store.database.execute(schedules.update().values(due=time.time() + KILL_SECONDS))
        waiting, killed = sessions, 0
        while waiting and time.monotonic() - began < PATIENCE_SECONDS:
            time.sleep(1)
            waiting = [each for each in waiting if len(store.read(each, "turn_ended")) < TURNS]
            if kills and len(waiting) > JOBS and time.monotonic() - killed_at > KILL_SECONDS:
                running.pop(chance.randrange(workers)).kill()
                running.append(start("worker", f"--jobs={JOBS}"))
                killed, killed_at = killed + 1, time.monotonic()
        seconds = time.monotonic() - began
        endings = [r.event for each in sessions for r in store.read(each, "turn_ended")]
        files = Path(home, "workspaces").glob("*/marks")
        marks = [mark for file in files for mark in file.read_text().split()]
        heard = sum(len(store.read(each, "user_message")) for each in sessions)
        done = sum(getattr(each, "status", "") == "done" for each in endings)
        return {
            "turns a minute": SESSIONS * TURNS / seconds * 60,
            "kills": killed,
            "messages lost or doubled": abs(SESSIONS * TURNS - heard) + abs(heard - done),
            "cells run twice": len(marks) - len(set(marks)),
            "cells run": len(marks),
            "runs of the schedule": len(store.latest(among="all")) - SESSIONS,
        }


def main() -> int:
    arms = {"1 worker": (1, False), "3 workers": (3, False), "3, killed": (3, True)}
    with postgres() as make:
        found = {name: measure(make(), n, kills=kills) for name, (n, kills) in arms.items()}
    print(f"| | {' | '.join(found)} |\n|---|---|---|---|")
    for name in found["1 worker"]:
        print(f"| {name} | {' | '.join(f'{each[name]:.0f}' for each in found.values())} |")
    faults = (x["messages lost or doubled"] + x["cells run twice"] for x in found.values())
    missed = (abs(each["runs of the schedule"] - 1) for each in found.values())
    return report([("Faults", sum(faults) + sum(missed), 0)])


if __name__ == "__main__":
    sys.exit(main())
