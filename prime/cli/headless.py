"""A run with no screen: what goes to stdout and stderr, signals, and the exit status."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import BinaryIO

import msgspec

from prime.app.controls import OpenSession, SessionControls
from prime.app.export import json_line
from prime.cli.terminal import complain, dollars, print_json, write
from prime.cli.transcript import OUTPUT_LINES, TerminalTranscript
from prime.core.events import Decided, Live, Notice, Progress, Record, Requested, Result
from prime.core.text import counted
from prime.tools.user_messages import TypedMessage
from prime_kernels.output import plain

EXIT_CODES = {"done": 0, "failed": 1, "limit": 3, "error": 4}
_NOTIFY_SECONDS = 60


class HeadlessRun:
    def __init__(self, as_json: bool, notify: str | None) -> None:
        self._as_json, self._notify = as_json, notify
        self._transcript = TerminalTranscript(sys.stderr, OUTPUT_LINES)
        self._session: OpenSession | None = None
        self._id = ""
        self._decided: set[str] = set()
        self._signal: signal.Signals | None = None

    def run(
        self,
        controls: SessionControls,
        resume: str | None,
        task: TypedMessage | None,
        inputs: Mapping[str, BinaryIO],
    ) -> int:
        """Returns the exit status."""
        try:
            result = asyncio.run(self._run(controls, resume, task, inputs))
        except Exception as error:
            if self._session:
                self._tell(Result(self._session.id, "error", None, 0, 0, None, str(error)))
            raise
        self._show_result(result)
        self._tell(result)
        return EXIT_CODES.get(result.status, 128 + (self._signal or signal.SIGINT))

    async def _run(
        self,
        controls: SessionControls,
        resume: str | None,
        task: TypedMessage | None,
        inputs: Mapping[str, BinaryIO],
    ) -> Result:
        async with controls.open(resume, on_event=self._show) as session:
            if task is not None:
                # Before the handlers below, which could not break off the reading of a pipe.
                signal.signal(signal.SIGINT, signal.default_int_handler)
                session.post(task.text, inputs, pictures=task.pictures, typed=task.typed)
            if self._signal:  # nobody read the first notice
                sys.exit(128 + self._signal)
            self._session, self._id = session, session.id
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    asyncio.get_running_loop().add_signal_handler(number, self._interrupt, number)
            return await session.run()

    def _tell(self, result: Result | Requested) -> None:
        """The result reaches the command as data, never as part of its text."""
        if not self._notify:
            return
        status = result.status if isinstance(result, Result) else "waiting"
        try:
            subprocess.run(
                self._notify,
                shell=True,
                check=True,
                input=msgspec.json.encode(result) + b"\n",
                stdout=sys.stderr,
                env={**os.environ, "PRIME_SESSION": self._id, "PRIME_STATUS": status},
                timeout=_NOTIFY_SECONDS,
            )
        except subprocess.SubprocessError as error:
            complain(f"--notify failed: {error}")

    def _interrupt(self, number: signal.Signals) -> None:
        if self._signal == number == signal.SIGINT:  # a second Ctrl+C does not wait for the cell
            os._exit(128 + number)
        self._signal = self._signal or number
        if self._session:
            self._session.stop(f"Stopped by {number.name}.")

    def _tell_if_waiting(self, request: Requested) -> None:
        if request.id not in self._decided:
            threading.Thread(target=self._tell, args=[request]).start()

    def _show(self, news: Record | Live) -> None:
        match news:
            case Record(event=Requested() as request):
                self._id = news.session
                asyncio.get_running_loop().call_soon(self._tell_if_waiting, request)
            case Record(event=Decided(request=key)):
                self._decided.add(key)
        if not self._as_json:
            self._transcript.show(news)
            return
        if isinstance(news, Record) and not write(sys.stdout, json_line(news) + "\n"):
            self._interrupt(signal.SIGPIPE)
        if isinstance(
            news.event if isinstance(news, Record) else news,
            Notice | Progress | Requested | Decided,
        ):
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
