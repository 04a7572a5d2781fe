"""`prime train watch` can run as a user service: systemd's on Linux, launchd's on macOS."""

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
    """Write the service's file, start the service, and return the file's path."""
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    if "PRIME_HOME" in variables:
        variables["PRIME_HOME"] = str(home.data)
    file = _file()
    file.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform == "darwin":
        log = str(home.cache / "watch.log")
        job = {"Label": _NAME, "ProgramArguments": _COMMAND, "EnvironmentVariables": variables}
        more = {"KeepAlive": True, "Nice": 10, "ExitTimeOut": 300, "StandardErrorPath": log}
        file.write_bytes(plistlib.dumps(job | more))
        _run_command("launchctl", "load", "-w", str(file))
    else:
        command = " ".join(_quoted(word).replace("$", "$$") for word in _COMMAND)
        pairs = " ".join(_quoted(f"{name}={value}") for name, value in variables.items())
        file.write_text(_UNIT.format(command=command, variables=pairs))
        _run_command("systemctl", "--user", "daemon-reload")
        _run_command("systemctl", "--user", "enable", _NAME)
        _run_command("systemctl", "--user", "restart", _NAME)
    return file


def uninstall() -> bool:
    """Stop and remove the service. Return whether it was installed."""
    if not (file := _file()).exists():
        return False
    try:
        if sys.platform == "darwin":
            _run_command("launchctl", "unload", str(file))
        else:
            _run_command("systemctl", "--user", "disable", "--now", _NAME)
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


def _run_command(*command: str) -> None:
    cause = "there is no such program"
    if shutil.which(command[0]):
        result = subprocess.run(command, capture_output=True, text=True)
        if not result.returncode:
            return
        cause = result.stderr.strip()
    raise PrimeError(
        f"`{' '.join(command)}` failed: {cause}. Run `prime train watch` in another way."
    )
