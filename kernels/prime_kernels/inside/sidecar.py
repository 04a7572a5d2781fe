"""This module runs the scripts of `sidecars/` for a kernel."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import threading
from pathlib import Path
from typing import Any

from prime_kernels.inside.host import HelperError

_FOLDER = Path(__file__).parent.parent / "sidecars"


class Sidecar:
    """A sidecar is a child of this kernel, in its sandbox, that runs on Prime's own packages."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return bool(self._process and self._process.poll() is None)

    def call(self, function: str, *arguments: Any) -> Any:
        """Call a function of the script and return its value, starting the process if needed."""
        request = json.dumps([function, *arguments]).encode() + b"\n"
        with self._lock:
            process = self._process if self._process and self.is_running else self._start()
            assert process.stdin and process.stdout
            try:
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(request)
                    process.stdin.flush()
                answer = json.loads(process.stdout.readline() or '{"error": "Its process ended."}')
            except KeyboardInterrupt:  # the late answer would be taken for the next one
                self.close()
                raise
        if "error" in answer:
            raise HelperError(answer["error"])
        return answer["value"]

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with process:
                process.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        command = [os.environ["PRIME_PYTHON"], "-EP", str(_FOLDER / "serve.py"), self._name]
        pipe = subprocess.PIPE
        # Its own process group, so that interrupting a cell spares it.
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, preexec_fn=os.setpgrp)
        return self._process
