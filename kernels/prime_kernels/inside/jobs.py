"""This module runs shell commands that go on while later cells run."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from prime_kernels.inside import host

SHELL = shutil.which("bash") or "/bin/sh"
_OVERLAP_BYTES = 4096  # a match for `until` may straddle two looks at the log


class Job:
    """A background command. `log` is the path of its output, and `exit_code` None while it runs."""

    def __init__(self, command: str) -> None:
        self.command = command
        descriptor, name = tempfile.mkstemp(".log", "job-", os.environ["PRIME_SCRATCH"])
        self.log = Path(name)
        self._shown = 0
        with os.fdopen(descriptor, "wb") as log:
            # Its own process group, so that interrupting a cell spares it.
            self._process = subprocess.Popen(
                [SHELL, "-c", command], stdout=log, stderr=log, preexec_fn=os.setpgrp
            )

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def wait(self, timeout: float = 1800, until: str | None = None) -> int | None:
        """Wait until the job ends, new output matches the regex `until`, or `timeout` seconds pass.

        Prints the new output and the job's state, and returns its exit status if it has ended.
        The wait does not count towards the cell's time limit.
        """
        deadline = time.monotonic() + timeout
        searched = self._shown
        with self.log.open("rb") as log:
            with host.off_the_clock():
                while self.exit_code is None and time.monotonic() < deadline:
                    if until:
                        log.seek(max(searched - _OVERLAP_BYTES, self._shown))
                        if re.search(until, log.read().decode(errors="replace"), re.M):
                            break
                        searched = log.tell()
                    time.sleep(0.05)
            log.seek(self._shown)
            end = self.log.stat().st_size
            while log.tell() < end:
                print(log.readline(2**20).decode(errors="backslashreplace"), end="")
            self._shown = log.tell()
        print(self)
        return self.exit_code

    def stop(self) -> Job:
        """End the job and what it started: politely, and after two seconds by force."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self._process.pid, number)
                self._process.wait(2)
        return self

    def __repr__(self) -> str:
        state = "still running" if self.exit_code is None else f"exit status {self.exit_code}"
        return f"<job {self.command!r}: {state}>"


def has_children() -> bool:
    """Return whether anything that this kernel has started is running. The host calls this."""
    for process in psutil.Process(os.getppid()).children(recursive=True):
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            is_ours = process.pid != os.getpid() and os.getsid(process.pid) == os.getpid()
            if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def background(command: str) -> Job:
    """Start a shell command and return at once. The job has .wait(), .stop() and .exit_code."""
    return Job(command)
