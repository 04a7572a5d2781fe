"""Runs with no terminal: detach, follow, steer, stop, notify, and outages."""

import json
import os
import subprocess

import psutil
import pytest

from prime.agent import model_requests
from support.harness import PRIME, alive, json_lines, wait_until
from support.model_server import Code, Refusal

WAITS = Code("n = len(data)\n!touch begun; until test -e go; do sleep 0.05; done")


@pytest.fixture
def detached(harness, workspace):
    harness.server.script(WAITS, Code("done(f'$(touch injected) {n}')"))
    notify = 'cat > told; echo "$PRIME_STATUS" > status'
    run = harness.command(
        "Work", "--detach", "--json", "--input", "-", "--notify", notify, stdin="abc"
    )
    [started] = json_lines(run.stdout)
    process = psutil.Process(started["pid"])
    wait_until((workspace / "begun").exists)
    yield started["session"]
    for left in alive([process]):
        left.kill()


def test_a_detached_run_is_attached_to_steered_and_notifies(harness, workspace, detached):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*PRIME, "sessions", "attach", detached], text=True, **pipes) as attached:
        attached.stdin.write("Typed\n")
        attached.stdin.flush()
        assert "Work" in attached.stdout.readline()
        assert harness.cli("sessions", "send", detached, "Sent").returncode == 0
        (workspace / "go").touch()

        assert "done: $(touch injected) 3" in attached.stdout.read()
        assert attached.wait() == 0
    assert harness.server.last_message() == "Typed\n\nSent"
    wait_until(lambda: (workspace / "status").exists() and (workspace / "status").read_text())
    assert (workspace / "status").read_text() == "done\n"
    assert json.loads((workspace / "told").read_text())["session"] == detached
    assert not (workspace / "injected").exists()


def test_a_detached_run_is_stopped_from_elsewhere(harness, detached):
    assert harness.cli("sessions", "stop", detached).returncode == 0
    followed = harness.cli("sessions", "show", "--follow", "--json", detached)

    assert (followed.returncode, json_lines(followed.stdout)[-1]["status"]) == (130, "interrupted")


def test_a_detached_run_outlasts_its_retries(harness):
    harness.server.script(Refusal(503))
    [started] = json_lines(
        harness.cli(
            "run",
            "Work",
            "--detach",
            "--json",
            "--base-url",
            harness.server.url,
            env=os.environ | {"PRIME_RETRIES": "0"},
        ).stdout
    )
    try:
        wait_until(
            lambda: (
                "Trying again in 60 s" in harness.cli("sessions", "show", started["session"]).stdout
            )
        )
        assert os.getsid(started["pid"]) == started["pid"]  # no hang-up reaches it
    finally:
        psutil.Process(started["pid"]).kill()


async def test_an_outage_is_outwaited(harness, monkeypatch):
    monkeypatch.setattr(model_requests, "OUTWAIT_SECONDS", 0.05)

    assert (
        await harness.run(*[Refusal(503)] * 9, "Back.", retries=0, outwait=True)
    ).answer == "Back."
