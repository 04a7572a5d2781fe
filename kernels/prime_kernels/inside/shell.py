"""ipykernel, set up for a reader that is a model.

All output goes to the process's real stdout. One pipe keeps prints, results, tracebacks and
subprocesses in order, slows a flood down, and still holds the last words of a crash.
"""

from __future__ import annotations

import asyncio
import contextlib
import io
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from ipykernel.displayhook import ZMQShellDisplayHook
from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from ipykernel.zmqshell import ZMQDisplayPublisher, ZMQInteractiveShell
from traitlets import Type
from traitlets.config import Config

from prime_kernels.inside import helpers, host
from prime_kernels.inside.jobs import SHELL

# The debugger would double the time and memory that a start takes.
sys.modules["debugpy"] = None  # type: ignore[assignment]
import ipykernel.debugger  # noqa: E402, F401

del sys.modules["debugpy"]

_OWN_FRAME = re.compile(r"\s*File .*/(IPython|ipykernel|prime_kernels)/")


class _PrintedResults(ZMQShellDisplayHook):
    def write_format_data(self, format_dict: dict[str, Any], md_dict: Any = None) -> None:
        print(format_dict.get("text/plain", ""))


class _PrintedDisplays(ZMQDisplayPublisher):
    def publish(self, data: dict[str, Any], *_: Any, **__: Any) -> None:
        print(data.get("text/markdown") or data.get("text/plain", ""))


class _Shell(ZMQInteractiveShell):
    displayhook_class = Type(_PrintedResults)
    display_pub_class = Type(_PrintedDisplays)

    def system(self, cmd: str) -> None:
        """Run a `!command`, with no terminal to wait on, and say if it failed."""
        status = subprocess.call([SHELL, "-c", self.var_expand(cmd, depth=1)])  # type: ignore[no-untyped-call]
        self.user_ns["_exit_code"] = status
        if status:
            print(f"[exit status {status}]")

    def init_user_ns(self) -> None:
        super().init_user_ns()  # type: ignore[no-untyped-call]
        # A script's `exit()` should end the cell, and not the kernel with all its variables.
        for namespace in (self.user_ns, self.user_ns_hidden):
            namespace.update(exit=sys.exit, quit=sys.exit)

    def init_environment(self) -> None:
        """Leave out ipykernel's variables, which force colours on every command."""

    def _showtraceback(self, etype: Any, evalue: Any, stb: list[str]) -> None:
        if kept := [entry for entry in stb if not _OWN_FRAME.match(entry)]:
            print(self.InteractiveTB.stb2text(kept).rstrip(), file=sys.__stdout__)

    def _tee(self, channel: str) -> Any:
        return contextlib.nullcontext()  # IPython would keep a copy of all output in memory


class _Kernel(IPythonKernel):
    shell_class = Type(_Shell)

    @contextlib.contextmanager
    def _cancel_on_sigint(self, future: Any) -> Iterator[None]:
        """Interrupt a cell that uses `await` also while it blocks, as ipykernel does not."""

        def interrupt(*_: object) -> None:
            if asyncio.current_task(future.get_loop()) is future:
                raise KeyboardInterrupt
            future.get_loop().call_soon_threadsafe(future.cancel)

        previous = signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)


def _stream(descriptor: int) -> io.TextIOWrapper:
    raw = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)


def serve(connection: dict[str, Any]) -> None:
    vars(sys).update(stdout=_stream(1), stderr=_stream(2))
    vars(sys).update(__stdout__=sys.stdout, __stderr__=sys.stderr)
    config = Config(
        Session={"key": connection.pop("key").encode()},
        HistoryManager={"enabled": False},
        Kernel={"_execute_sleep": 0},
        InteractiveShell={
            "xmode": "Plain",
            "colors": "nocolor",
            "cache_size": 10,
            "display_page": True,
        },
    )
    app = IPKernelApp.instance(
        config=config,
        kernel_class=_Kernel,
        outstream_class=None,
        parent_handle=os.getppid(),
        connection_file=f"{connection['ip']}.json",
        **connection,
    )
    app.initialize([])
    host.connect(app.kernel)
    helpers.install(app.kernel.shell)
    app.start()
