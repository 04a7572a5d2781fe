"""This module finds how long the keyboard and the mouse have been idle, on Linux and macOS."""

import contextlib
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

_BUS = "gdbus call --session --dest {0} --object-path {1} --method {0}.{2}"
_GNOME = "org.gnome.Mutter.IdleMonitor", "/org/gnome/Mutter/IdleMonitor/Core", "GetIdletime"
_KDE = "org.freedesktop.ScreenSaver", "/ScreenSaver", "GetSessionIdleTime"
# Each command, with the number in its output and that number's seconds.
_DESKTOPS = [
    ("ioreg -c IOHIDSystem -d 4", r'"HIDIdleTime" = (\d+)', 1e-9),
    (_BUS.format(*_GNOME), r"uint64 (\d+)", 1e-3),
    (_BUS.format(*_KDE), r"uint32 (\d+)", 1e-3),
    ("xprintidle", r"^(\d+)", 1e-3),
]


def idle_seconds(devices: Path = Path("/dev")) -> float | None:
    """Return the seconds since the last input to the desktop or a terminal.

    Return None on a desktop that does not report that, as a quiet terminal then means nothing.
    """
    desktop = next((idle for each in _DESKTOPS if (idle := _desktop_idle(*each)) is not None), None)
    if desktop is None and {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        return None
    return min([*_terminals_idle(devices), float("inf") if desktop is None else desktop])


def _desktop_idle(command: str, pattern: str, unit: float) -> float | None:
    program, *words = command.split()
    # Under Wayland, X sees only the input to its own windows.
    if not shutil.which(program) or (program == "xprintidle" and "WAYLAND_DISPLAY" in os.environ):
        return None
    with contextlib.suppress(subprocess.TimeoutExpired):
        result = subprocess.run([program, *words], capture_output=True, text=True, timeout=2)
        if found := re.search(pattern, result.stdout):
            return int(found[1]) * unit
    return None


def _terminals_idle(devices: Path) -> list[float]:
    """Return the seconds since each of the user's terminals was typed in, over SSH too.

    Typing makes a program read the device, which sets its access time.
    """
    idle = []
    for path in [*devices.glob("pts/[0-9]*"), *devices.glob("tty[0-9]*"), *devices.glob("ttys0*")]:
        with contextlib.suppress(FileNotFoundError):
            if (status := path.stat()).st_uid == os.getuid():
                idle.append(max(time.time() - status.st_atime, 0))
    return idle
