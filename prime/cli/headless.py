"""A run with no screen: what goes to stdout and stderr, signals, and the exit status."""

import asyncio
import os
import signal
import sys

from prime.app.client import Client
from prime.app.export import json_line
from prime.cli.terminal import dollars, print_json, write
from prime.cli.transcript import Transcript
from prime.core.events import Live, Notice, Progress, Record, Result
from prime.core.text import counted
from prime.sessions.session import Session
from prime_kernels.output import plain

EXIT_CODES = {"done": 0, "failed": 1, "limit": 3, "error": 4}
_OUTPUT_LINES = 16


def run_headless(client: Client, resume: str | None, task: str | None, as_json: bool) -> int:
    return asyncio.run(_Run(as_json).run(client, resume, task))


class _Run:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._transcript = Transcript(sys.stderr, _OUTPUT_LINES)
        self._session: Session | None = None
        self._signal: signal.Signals | None = None

    async def run(self, client: Client, resume: str | None, task: str | None) -> int:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, self._interrupt, number)
        async with client.open(resume, on_event=self._show) as self._session:
            if self._signal:  # nobody read the first notice
                return 128 + self._signal
            result = await self._session.run(task)
        self._show_result(result)
        return EXIT_CODES.get(result.status, 128 + (self._signal or signal.SIGINT))

    def _interrupt(self, number: signal.Signals) -> None:
        if self._signal == number == signal.SIGINT:  # a second Ctrl+C does not wait for the cell
            os._exit(128 + number)
        self._signal = self._signal or number
        if self._session:
            self._session.stop(f"Stopped by {number.name}.")

    def _show(self, news: Record | Live) -> None:
        if not self._as_json:
            self._transcript.show(news)
            return
        if isinstance(news, Record) and not write(sys.stdout, json_line(news) + "\n"):
            self._interrupt(signal.SIGPIPE)
        if isinstance(news.event if isinstance(news, Record) else news, Notice | Progress):
            self._transcript.show(news)

    def _show_result(self, result: Result) -> None:
        if result.reason:
            self._transcript.line(result.reason, "red")
        if self._as_json:
            print_json([result])
            return
        spent = [counted(result.steps, "step"), counted(result.tokens, "token")]
        summary = f"{result.status}: {', '.join(spent)}, cost {dollars(result.cost)}."
        follow = "Session" if result.status == "done" else "Go on with: prime run --resume"
        self._transcript.line(f"{summary} {follow} {result.session}", "dim")
        if result.answer is None:
            return
        if not sys.stdout.isatty():
            write(sys.stdout, result.answer.removesuffix("\n") + "\n")
        elif not (sys.stderr.isatty() and result.answer == self._transcript.last_text):
            write(sys.stdout, plain(result.answer) + "\n")
