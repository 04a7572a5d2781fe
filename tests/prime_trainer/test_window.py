"""When training may run: hours, the keyboard, a calendar, the GPU, and the service."""

import datetime
import os
import plistlib
import shlex
import subprocess
import sys
import time
import types
from zoneinfo import ZoneInfo

import pytest

from prime.core.home import Home
from prime.training import user_service
from prime_trainer.away import gpu, keyboard
from prime_trainer.away.calendar import Calendar, busy_spans
from prime_trainer.away.hours import is_within, read_hours
from prime_trainer.away.window import TrainingSchedule
from prime_trainer.episodes import TrainerError

BERLIN = ZoneInfo("Europe/Berlin")
EVENTS = """BEGIN:VCALENDAR
VERSION:2.0
X-WR-TIMEZONE:Europe/Berlin
BEGIN:VEVENT
UID:weekly
DTSTART;TZID=Europe/Berlin:20260302T100000
DTEND;TZID=Europe/Berlin:20260302T110000
RRULE:FREQ=WEEKLY;BYDAY=MO
EXDATE;TZID=Europe/Berlin:20260309T100000
SUMMARY:Café
END:VEVENT
BEGIN:VEVENT
UID:weekly
RECURRENCE-ID;TZID=Europe/Berlin:20260316T100000
DTSTART;TZID=Europe/Berlin:20260316T150000
DTEND;TZID=Europe/Berlin:20260316T160000
END:VEVENT
BEGIN:VEVENT
UID:free
DTSTART:20260303T090000Z
DURATION:PT1H
TRANSP:TRANSPARENT
END:VEVENT
BEGIN:VEVENT
UID:cancelled
DTSTART:20260304T090000Z
DURATION:PT1H
STATUS:CANCELLED
END:VEVENT
BEGIN:VEVENT
UID:birthday
DTSTART;VALUE=DATE:20260305
END:VEVENT
BEGIN:VEVENT
UID:trip
DTSTART;VALUE=DATE:20260306
DTEND;VALUE=DATE:20260307
TRANSP:OPAQUE
END:VEVENT
END:VCALENDAR
"""
BUSY = {"03-02T10:30": True, "03-02T11:00": False, "03-09T10:30": False, "03-16T10:30": False}
BUSY |= {"03-16T15:30": True, "03-30T10:30": True, "03-30T11:30": False, "03-03T10:30": False}
BUSY |= {"03-04T10:30": False, "03-05T10:30": False, "03-06T00:30": True, "03-07T00:30": False}


def at(moment):
    return datetime.datetime.fromisoformat(f"2026-{moment}").replace(tzinfo=BERLIN)


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Only those that a test makes are on the PATH. Each notes its arguments."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(folder))
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)

    def make(name, output=""):
        (file := folder / name).write_text(
            f'#!/bin/sh\necho "$@" >>$0.log\necho {shlex.quote(output)}'
        )
        file.chmod(0o755)
        return file.with_suffix(".log")

    return make


@pytest.mark.parametrize(("night", "hours"), [("03-28", 7), ("10-24", 9), ("06-01", 8)])
def test_sleep_hours_follow_the_clock_across_midnight_and_its_changes(night, hours):
    noon, spans = at(f"{night}T12:00").astimezone(datetime.UTC), read_hours("23:00-07:00")
    day = [(noon + datetime.timedelta(minutes=n)).astimezone(BERLIN) for n in range(1440)]
    open_ = [moment for moment in day if is_within(spans, moment)]

    assert (len(open_), f"{open_[0]:%H:%M} {open_[-1]:%H:%M}") == (hours * 60, "23:00 06:59")


@pytest.mark.parametrize("text", ["23-7", "11pm-7am", " 11:00 P.M. to 7 AM", "23.00\u201307.00"])
def test_hours_are_read_as_people_write_them(text):
    assert read_hours(text) == [(23 * 60, 7 * 60)]


@pytest.mark.parametrize("text", ["night", "23:00", "25-7", "9-5pm", "13pm-2am", "1:60-3", "1-2,x"])
def test_other_hours_are_refused(text):
    with pytest.raises(TrainerError, match="Write 23:00-07:00"):
        read_hours(text)


@pytest.mark.parametrize("save", [str, lambda text: "\ufeff\r\n" + text.replace("\n", " \r\n")])
def test_a_calendar_is_busy_in_recurring_events_and_not_in_free_ones(tmp_path, save):
    (file := tmp_path / "work.ics").write_bytes(save(EVENTS).encode())
    calendar = Calendar(str(file))

    assert {moment: calendar.is_busy(at(moment)) for moment in BUSY} == BUSY
    assert not calendar.problem


def test_a_calendar_comes_from_a_url_that_stays_secret(server):
    server.pages["/private-1234/basic.ics"] = EVENTS.encode()
    calendar = Calendar(f"{server.root}/private-1234/basic.ics")
    assert calendar.is_busy(at("03-02T10:00"))
    server.pages.clear()

    assert calendar.is_busy(at("03-02T10:30"))  # as it was last read
    assert "HTTP 404" in calendar.problem and "private" not in calendar.problem


@pytest.mark.parametrize("text", ["", "<html>Sign in</html>", EVENTS.replace("WEEKLY", "SECONDLY")])
def test_a_file_that_is_no_calendar_is_reported(tmp_path, text):
    (file := tmp_path / "work.ics").write_text(text)

    assert not (calendar := Calendar(str(file))).is_busy(at("03-02T10:30"))
    assert "Check train_calendar" in calendar.problem


@pytest.mark.parametrize(
    ("program", "output"),
    [
        ("ioreg", '| "HIDIdleTime" = 90000000000'),
        ("gdbus", "(uint64 90000,)"),
        ("xprintidle", "90000"),
    ],
)
def test_idleness_is_the_least_of_the_desktops_and_the_terminals(
    programs, tmp_path, monkeypatch, program, output
):
    monkeypatch.setenv("DISPLAY", ":0")
    assert keyboard.idle_seconds(tmp_path) is None
    programs(program, output)
    assert keyboard.idle_seconds(tmp_path) == pytest.approx(90)
    (tmp_path / "tty1").touch()
    os.utime(tmp_path / "tty1", (time.time() - 20, 0))
    assert keyboard.idle_seconds(tmp_path) == pytest.approx(20, abs=5)


@pytest.mark.parametrize(
    ("moment", "typed", "quiet", "rival", "why"),
    [
        ("03-03T02:00", 400, 9999, None, "It is within the sleep hours"),
        ("03-02T10:30", 400, 9999, None, "Your calendar is busy"),
        ("03-03T14:00", 2000, 9999, None, "The keyboard is idle"),
        ("03-03T14:00", 400, 9999, None, "It waits for the hours 23-7, or 30 idle minutes, or a"),
        ("03-03T14:00", None, 9999, None, "It waits"),
        ("03-03T02:00", 5, 9999, None, "You are at work"),
        ("03-03T02:00", 9999, 0, None, "You are at work"),
        ("03-03T02:00", 9999, 9999, "blender", "blender is using the GPU"),
    ],
)
def test_a_window_needs_a_sign_of_absence_and_none_of_presence(
    tmp_path, monkeypatch, moment, typed, quiet, rival, why
):
    (tmp_path / "work.ics").write_text(EVENTS)
    monkeypatch.setattr(keyboard, "idle_seconds", lambda: typed)
    monkeypatch.setattr(gpu, "competing_process", lambda: rival)
    window = TrainingSchedule("23-7", 1800, str(tmp_path / "work.ics"), lambda: quiet).window(
        at(moment)
    )

    assert window.why.startswith(why)
    assert window.open == why.startswith(("It is", "Your", "The"))


@pytest.mark.parametrize(
    ("words", "load", "found"), [("x", 90, True), ("x", 3, False), ("vllm", 90, False)]
)
def test_a_busy_process_on_the_gpu_is_a_rival_unless_it_serves(monkeypatch, words, load, found):
    import pynvml

    with subprocess.Popen(["sh", "-c", "read x", words], stdin=subprocess.PIPE) as process:
        samples = [types.SimpleNamespace(pid=process.pid, smUtil=load)]
        for name in ("nvmlInit", "nvmlDeviceGetHandleByIndex", "nvmlDeviceGetProcessUtilization"):
            monkeypatch.setattr(pynvml, name, lambda *_: samples)

        assert gpu.competing_process() == ("sh" if found else None)


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_the_service_is_installed_with_no_key(programs, tmp_path, monkeypatch, platform):
    for name, value in {
        "HOME": tmp_path,
        "XDG_CONFIG_HOME": tmp_path,
        "OPENAI_API_KEY": "k3y",
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("PRIME_HOME", home := str(tmp_path / '100% "mine"'))
    monkeypatch.setattr(user_service, "sys", types.SimpleNamespace(platform=platform))
    log = programs({"linux": "systemctl", "darwin": "launchctl"}[platform])
    text = (file := user_service.install(Home.find())).read_text()

    if platform == "linux":
        lines = dict(
            line.split("=", 1) for line in text.replace("%%", "%").split("\n") if "=" in line
        )
        command, variables = shlex.split(lines["ExecStart"]), shlex.split(lines["Environment"])
    else:
        job = plistlib.loads(text.encode())
        command = job["ProgramArguments"]
        variables = list(map("=".join, job["EnvironmentVariables"].items()))
    assert command == [sys.executable, "-P", "-m", "prime", "train", "watch"]
    assert f"PRIME_HOME={home}" in variables and "k3y" not in text
    assert user_service.uninstall() and not file.exists() and not user_service.uninstall()
    assert ("enable" in log.read_text()) or ("load -w" in log.read_text())


def test_a_rule_that_never_ends_does_not_hold_up_the_window(tmp_path, monkeypatch):
    monkeypatch.setattr("prime_trainer.away.calendar._READING_SECONDS", 2)
    event = "UID:1\nDTSTART:20260301T100000Z\nRRULE:FREQ=DAILY;INTERVAL=0"
    file = tmp_path / "invited.ics"
    file.write_text(f"BEGIN:VCALENDAR\nBEGIN:VEVENT\n{event}\nEND:VEVENT\nEND:VCALENDAR\n")
    calendar = Calendar(str(file))

    assert not calendar.is_busy(datetime.datetime(2026, 3, 2, tzinfo=datetime.UTC))
    assert "take over 2 s" in calendar.problem


def test_an_unknown_time_zone_is_not_taken_for_this_one():
    event = "BEGIN:VEVENT\nUID:1\nDTSTART;TZID=Europe/Olso:20260302T100000\nEND:VEVENT"

    with pytest.raises(TrainerError, match="Europe/Olso"):
        busy_spans(f"BEGIN:VCALENDAR\n{event}\nEND:VCALENDAR".encode(), at("03-02T10:30"))
