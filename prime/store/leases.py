"""This module identifies the process that holds a session, and checks that it is alive."""

import os
import socket
import time

import psutil

HEARTBEAT_SECONDS = 10
_SILENCE_SECONDS = 60  # after which a process on another machine counts as gone


def this_process() -> str:
    """Return this process's identity as a lease holder: its pid, start time and host name."""
    return f"{os.getpid()} {psutil.Process().create_time():.0f} {socket.gethostname()}"


def is_alive(holder: str, last_heartbeat: float) -> bool:
    """Return whether the holder still runs. On another machine, judge by its heartbeat."""
    pid, started, machine = holder.split(" ", 2)
    if machine != socket.gethostname():
        return time.time() - last_heartbeat < _SILENCE_SECONDS
    try:
        process = psutil.Process(int(pid))
        # Process ids are used again; start times shift a little when the clock is set.
        same = abs(process.create_time() - float(started)) < 3
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def describe(holder: str) -> str:
    pid, _, machine = holder.split(" ", 2)
    return f"process {pid} on {machine}"
