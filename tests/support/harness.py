"""This module drives Prime against a scripted model, and has small helpers for any test."""

import json
import os
import re
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import httpx2
import psutil
import pytest

import prime
from prime.core.events import CellFinished
from prime_kernels.sandbox import landlock
from prime_kernels.sandbox.bubblewrap import Bubblewrap
from support.fork_server import ForkServer

BUBBLEWRAP = Bubblewrap(Path("/nowhere"))
SANDBOX = "off" if BUBBLEWRAP.problem() else "strict"
# CI installs bubblewrap, so there a test that needs it fails rather than skips.
needs_sandbox = pytest.mark.skipif(
    SANDBOX == "off" and not os.environ.get("CI"), reason="needs bubblewrap"
)
PRIME = [sys.executable, "-P", "-m", "prime"]
TOKEN = "a-token-for-tests"
FORK_SERVER = ForkServer()


class Served:
    """This is a running `prime serve`, with an HTTP client for it."""

    def __init__(self, process, url, log):
        self.process, self.url, self.log = process, url, log
        self.http = self.client(TOKEN)

    def client(self, token):
        headers = {"Authorization": f"Bearer {token}"}
        options = {"timeout": 60, "trust_env": False, "verify": False}
        return httpx2.Client(base_url=self.url, headers=headers, **options)

    def log_of(self, session, *kinds, http=None):
        return (http or self.http).get(f"/v1/sessions/{session}/log", params={"kind": kinds}).json()


class Harness:
    """The harness runs Prime against a scripted server, from Python or as a command."""

    def __init__(self, workspace, server):
        self.workspace, self.server = workspace, server
        self.settings = {"model": "openai/scripted", "base_url": server.url, "sandbox": SANDBOX}
        self.processes = []
        self.events = []

    def client(self, **settings):
        return prime.Client(self.workspace, **self.settings | settings)

    async def run(self, *replies, task="Do it", resume=None, inputs=None, **settings):
        if replies:
            self.server.script(*replies)
        with self.client(**settings) as client:
            async with client.open(resume) as session:
                result = await session.run(task, inputs)
            self.events = [record.event for record in client.events(result.session)]
        return result

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def outputs(self):
        return [event.output for event in self.seen(CellFinished)]

    def start(self, *arguments, **options):
        """Start `prime run` in a new interpreter, with pipes for its streams."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*PRIME, "run", *self._flags(), *arguments]
        self.processes.append(
            subprocess.Popen(command, cwd=self.workspace, text=True, **pipes | options)
        )
        return self.processes[-1]

    def command(self, *arguments, stdin=""):
        """Run `prime run` to its end."""
        return self.cli("run", *self._flags(), *arguments, input=stdin, timeout=100)

    def serve(self, *arguments, **variables):
        """Start `prime serve`, and return once it listens."""
        log = self.workspace.parent / f"serve-{len(self.processes)}.log"
        with log.open("w") as file:
            arguments = ["serve", "--port=0", *self._flags(), *arguments]
            process = self.background(*arguments, log=file, **{"PRIME_TOKEN": TOKEN} | variables)
        wait_until(lambda: "Serving at" in log.read_text() or process.poll() is not None, 100)
        assert process.poll() is None, log.read_text()
        return Served(process, re.search(r"Serving at (\S+)", log.read_text())[1], log)

    def background(self, *arguments, log=sys.__stderr__, **variables):
        """Start any command with more environment variables. Its stderr goes to `log`."""
        with Path(os.devnull).open() as stdin:
            streams = [stdin, sys.__stdout__, log]
            process = FORK_SERVER.start(arguments, self.workspace, os.environ | variables, streams)
        self.processes.append(process)
        return process

    def cli(self, *arguments, **options):
        """Run any command to its end. Options that a fork cannot take get a new interpreter."""
        if options.keys() <= {"env", "input", "timeout", "check"}:
            return FORK_SERVER.run(arguments, self.workspace, **options)
        return subprocess.run(
            [*PRIME, *arguments], cwd=self.workspace, capture_output=True, text=True, **options
        )

    def _flags(self):
        return [f"--{name.replace('_', '-')}={value}" for name, value in self.settings.items()]


def without_sandbox(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setattr(landlock, "SCOPES_VERSION", 1000)


def git(folder, *words):
    return subprocess.check_output(["git", *words], cwd=folder, text=True).strip()


def commit(folder):
    git(folder, "init", "-q")
    git(folder, "commit", "-q", "--allow-empty", "-m", "First")


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def alive(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(lives, processes))


def make_wheel(folder):
    """Build a package named `tiny`, to install with no network."""
    path = folder / "tiny-1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("tiny.py", "VALUE = 7\n")
        info = "tiny-1.0.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def write_skill(folder, name, text, status="pinned"):
    marks = f"metadata:\n  prime-origin: learned\n  prime-status: {status}\n" * (status != "pinned")
    (folder / name).mkdir(parents=True)
    (folder / name / "SKILL.md").write_text(f"---\nname: {name}\n{marks}---\n\n{text}\n")
    return folder / name


def fields(**values):
    """Return a reply in the form that DSPy's chat adapter reads."""
    return "".join(f"[[ ## {name} ## ]]\n{value}\n\n" for name, value in values.items())
