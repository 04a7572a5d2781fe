"""This program runs a sandbox's first process under the seccomp filter, and answers paused calls.

The arguments are a `SupervisorPlan` as JSON, and then the command.
"""

import contextlib
import os
import select
import signal
import socket
import sys
import threading
from typing import NoReturn

from prime_kernels.supervisor import landlock, seccomp, syscalls
from prime_kernels.supervisor.answers import answer_connect, answer_write, append, status_field
from prime_kernels.supervisor.plan import UNLOGGED, SupervisorPlan
from prime_kernels.supervisor.seccomp import PausedCall


def main() -> NoReturn:
    plan = SupervisorPlan(sys.argv[1])
    log = os.open(plan.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    syscalls.call("prctl", syscalls.SET_CHILD_SUBREAPER, 1)
    own_socket, child_socket = socket.socketpair()
    if not (child := os.fork()):
        _exec_confined(sys.argv[2:], plan, child_socket)
    child_socket.close()
    signal.signal(signal.SIGTERM, lambda *_: _end(plan, 1))
    syscalls.call("prctl", syscalls.SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
    if listeners := socket.recv_fds(own_socket, 1, 1)[1]:
        _serve(listeners[0], child, plan, log)
    else:
        append(log, UNLOGGED)
    _, status = os.waitpid(child, 0)
    _end(plan, 1 if status else 0)


def _exec_confined(command: list[str], plan: SupervisorPlan, supervisor: socket.socket) -> NoReturn:
    """Confine this child, send the filter's listener to the supervisor, and run the command."""
    try:
        syscalls.call("prctl", syscalls.SET_NO_NEW_PRIVILEGES, 1)
        if plan.rules:
            landlock.confine(plan.rules, socket_files=not plan.checks_sockets)
        else:
            landlock.hide_abstract_sockets()
        try:
            listener = seccomp.install(
                confines=bool(plan.rules), network=plan.network, checks_sockets=plan.checks_sockets
            )
            socket.send_fds(supervisor, [b"+"], [listener])
        except OSError:  # as within another such filter. bubblewrap confines without it
            if plan.rules:
                raise
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec keeps that
        os.execv(command[0], command)
    except OSError as error:
        print(error.strerror, file=sys.stderr, flush=True)
        os._exit(1)


def _serve(listener: int, child: int, plan: SupervisorPlan, log: int) -> None:
    """Answer calls until the child has ended."""
    seccomp.speed_up(listener)
    ended = syscalls.call("pidfd_open", child)
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    waiting.register(ended, select.POLLIN)
    while ended not in (ready := dict(waiting.poll())):
        if not ready[listener] & select.POLLIN:
            return  # no process is left under the filter
        try:
            paused = PausedCall(listener)
        except (FileNotFoundError, InterruptedError):
            continue
        if paused.name == "connect":  # in a thread, as it may block
            threading.Thread(target=answer_connect, args=[paused, plan], daemon=True).start()
        else:
            answer_write(paused, plan, log)


def _end(plan: SupervisorPlan, status: int) -> NoReturn:
    """Kill all that is left of the sandbox. Each orphan becomes a child of this process."""
    import shutil

    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-1, os.WNOHANG)
            for process in filter(str.isdigit, os.listdir("/proc")):
                with contextlib.suppress(OSError, IndexError):
                    if status_field(process, "PPid") == os.getpid():
                        os.kill(int(process), signal.SIGKILL)
    with contextlib.suppress(OSError):
        os.utime(plan.log)  # so that a host which has died learns when the writing ended
    shutil.rmtree(plan.temporary, ignore_errors=True)
    os._exit(status)
