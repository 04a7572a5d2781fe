"""Time the TUI in a pseudo-terminal: its start, and a session of 10,000 steps against one of 10."""

import contextlib
import fcntl
import json
import os
import pty
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from targets import report

from prime.core import events as e
from prime.store.database import Database
from prime.store.store import Store

RUNS = 5
KEYS = "αβγδεζηθικλμνξοπρστυφχψωабвгдежзийклмнопрстуфхцчшщ"  # none is on the screen otherwise
EMPTY_APP = """
from textual.app import App
class Empty(App):
    def on_ready(self): self._driver.write("painted")
Empty().run()
"""


class Terminal:
    """A terminal types into a program, and times what it writes."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def time(self, keys: str, until: str) -> float:
        """Return the seconds from these keys until that text is written."""
        started, written = time.perf_counter(), b""
        os.write(self._descriptor, keys.encode())
        while until.encode() not in written:
            if not select.select([self._descriptor], [], [], 60)[0]:
                raise TimeoutError(f"{until!r} never came")
            written = written[-100:] + os.read(self._descriptor, 1 << 16)
        return time.perf_counter() - started

    def idle(self, seconds: float) -> None:
        until = time.perf_counter() + seconds
        while (left := until - time.perf_counter()) > 0:
            if select.select([self._descriptor], [], [], left)[0]:
                os.read(self._descriptor, 1 << 16)


@contextlib.contextmanager
def fresh_folder() -> Iterator[Path]:
    """Make a new home, as in a used one a turn would wait for the last session to be judged."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        folder = Path(temporary).resolve()
        for name in ("home", "work"):
            (folder / name).mkdir()
        yield folder


@contextlib.contextmanager
def terminal(folder: Path, *arguments: str) -> Iterator[Terminal]:
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 50, 160, 0, 0))
    variables = {"PRIME_HOME": str(folder / "home"), "TERM": "xterm-256color"}
    process = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder / "work",
        env=os.environ | variables,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
    )
    try:
        yield Terminal(ours)
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


class Streaming(BaseHTTPRequestHandler):
    """This handler streams a reply of Markdown that never ends, at 100 words a second."""

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        self.send_error(404)

    def do_POST(self) -> None:
        if b"messages" not in self.rfile.read(int(self.headers["Content-Length"])):
            return self.do_GET()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            for number in range(10**6):
                word = "**streaming** " if number % 40 else "\n\n"
                chunk = {"choices": [{"delta": {"content": word}}]}
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
                time.sleep(0.01)
        return None


def store_session(store: Store, workspace: Path, steps: int) -> str:
    """Store a session with the events of a real run, which compacts every 50 steps."""
    past: list[e.Event] = [e.UserMessage("Count")]
    for step in range(1, steps + 1):
        if step % 50 == 0:
            past.append(
                e.Compacted("Counted on.", "Counted on.", 100 - 2 * (step == 50), 0, "", 999)
            )
        cell = e.Cell(f"c{step}", f"total = {step} * 2\nfor n in range(9): print(n, total)")
        past += [
            e.Replied("m", "On to the **next** one.", [cell], step=step),
            e.Spent("m", "step", 900, 20),
            e.CellFinished(cell.id, "ok", "\n".join(f"{n} {step * 2}" for n in range(9))),
            e.Saved(workspace=str(workspace)),
        ]
    log = store.claim(store.create(workspace))
    log.append(*past, e.TurnEnded("done", "Finished **counting**"))
    log.update(title="Count")
    log.release()
    return log.session


def start(folder: Path, prime: list[str]) -> tuple[float, float]:
    with terminal(folder, "-c", EMPTY_APP) as screen:
        empty = screen.time("", "painted")
    with terminal(folder, *prime) as screen:
        return empty, screen.time("", "should Prime do") + screen.time(KEYS[0], KEYS[0])


def use(folder: Path, prime: list[str], steps: int) -> tuple[float, float, float, float]:
    """Return the seconds to open a session, to the first word, and for a median and slowest key."""
    with contextlib.closing(Database(folder / "home")) as database:
        session = store_session(Store(database), folder / "work", steps)
    with terminal(folder, *prime) as screen:
        screen.time("", "/ commands")
        screen.time(f"/resume {session}\r", f"step {steps}")
        screen.idle(1)
        opening = screen.time("\r", "counting")
        screen.idle(1)
        reply = screen.time("Go on\r", "streaming")
        keys = []
        for key in KEYS:
            screen.idle(0.083)
            keys.append(screen.time(key, key))
    return opening, reply, statistics.median(keys), max(keys)


def main() -> int:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Streaming)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/v1"
    prime = ["-m", "prime", "--model", "scripted", "--base-url", url]
    runs = []
    for _ in range(RUNS):
        with fresh_folder() as one, fresh_folder() as other:
            runs.append((*start(one, prime), *use(one, prime, 10), *use(other, prime, 10_000)))
    empty, typing, *uses = map(statistics.median, zip(*runs, strict=True))
    short, long = uses[:4], uses[4:]
    print(f"An empty app starts in {empty:.2f} s. Prime shows a typed key after {typing:.2f} s.\n")
    print(
        "| Steps | Open, ms | To the reply, ms | Key, ms | Slowest key, ms |\n|---|---|---|---|---|"
    )
    for steps, figures in (("10", short), ("10,000", long)):
        print(f"| {steps} | {' | '.join(f'{each * 1000:,.0f}' for each in figures)} |")
    return report(
        [
            ("Start to typing, over an empty app's start", typing / empty, 2),
            ("Opening 10,000 steps, over 10", long[0] / short[0], 1.5),
            ("Key to screen in 10,000 steps, over 10", long[2] / short[2], 1.5),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
