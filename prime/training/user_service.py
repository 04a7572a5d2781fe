"""`prime train watch` as a user service: systemd's on Linux, launchd's on macOS."""

import os
import plistlib
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs

from prime.core.errors import PrimeError
from prime.core.home import Home

_NAME = "prime-train"
_COMMAND = [sys.executable, "-P", "-m", "prime", "train", "watch"]
_VARIABLES = "PRIME_HOME", "PATH", "HF_HOME", "HF_HUB_CACHE", "OLLAMA_HOST"  # and never a key
_UNIT = """[Unit]
Description=Prime trains while you are away

[Service]
ExecStart={command}
Environment={variables}
Nice=10
Restart=on-failure
RestartSec=60
KillMode=mixed
TimeoutStopSec=300

[Install]
WantedBy=default.target
"""


def install(home: Home) -> Path:
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    variables |= {"PRIME_HOME": str(home.data)} if "PRIME_HOME" in variables else {}
    (file := _file()).parent.mkdir(parents=True, exist_ok=True)
    if sys.platform == "darwin":
        log = str(home.cache / "watch.log")
        job = {"Label": _NAME, "ProgramArguments": _COMMAND, "EnvironmentVariables": variables}
        more = {"KeepAlive": True, "Nice": 10, "ExitTimeOut": 300, "StandardErrorPath": log}
        file.write_bytes(plistlib.dumps(job | more))
        _order("launchctl", "load", "-w", str(file))
    else:
        command = " ".join(_quoted(word).replace("$", "$$") for word in _COMMAND)
        pairs = " ".join(_quoted(f"{name}={value}") for name, value in variables.items())
        file.write_text(_UNIT.format(command=command, variables=pairs))
        _order("systemctl", "--user", "daemon-reload")
        _order("systemctl", "--user", "enable", _NAME)
        _order("systemctl", "--user", "restart", _NAME)
    return file


def uninstall() -> bool:
    """Whether it was installed."""
    if not (file := _file()).exists():
        return False
    try:
        if sys.platform == "darwin":
            _order("launchctl", "unload", str(file))
        else:
            _order("systemctl", "--user", "disable", "--now", _NAME)
    finally:
        file.unlink()
    return True


def _file() -> Path:
    if sys.platform == "darwin":
        return Path.home() / "Library" / "LaunchAgents" / f"{_NAME}.plist"
    return platformdirs.user_config_path() / "systemd" / "user" / f"{_NAME}.service"


def _quoted(word: str) -> str:
    for plain, escaped in ("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("%", "%%"):
        word = word.replace(plain, escaped)
    return f'"{word}"'


def _order(*command: str) -> None:
    said = (
        subprocess.run(command, capture_output=True, text=True)
        if shutil.which(command[0])
        else None
    )
    if not said or said.returncode:
        cause = said.stderr.strip() if said else "there is no such program"
        raise PrimeError(
            f"`{' '.join(command)}` failed: {cause}. Run `prime train watch` in another way."
        )
