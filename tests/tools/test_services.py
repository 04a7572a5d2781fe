"""On one laptop: schedules, blobs, profiles and apps, and the front ends through a server."""

import datetime
import os
import time
import zoneinfo

import httpx2
import pytest

from prime.core.errors import UsageError
from prime.core.events import Requested
from prime.store.schedules import next_time, zone_named
from prime.store.schema import schedules
from support.harness import TOKEN, json_lines, needs_sandbox, wait_until
from support.model_server import Code
from support.screen import tui


def test_a_daily_job_runs_once_a_day_as_the_clocks_change():
    zone = zone_named("europe/oslo")
    moment = datetime.datetime(2027, 1, 1, tzinfo=zoneinfo.ZoneInfo(zone)).timestamp()
    times = [moment := next_time("30 2 * * *", zone, moment) for _ in range(365)]

    days = {datetime.datetime.fromtimestamp(each, zoneinfo.ZoneInfo(zone)).date() for each in times}
    assert len(days) == 365 and max(days) == datetime.date(2027, 12, 31)
    for cron in ("* * * * * *", "0 0 30 2 *", "daily", "61 * * * *"):
        with pytest.raises(UsageError, match="names no time"):
            next_time(cron, zone, 0)
    with pytest.raises(UsageError, match="no time zone"):
        zone_named("../etc/passwd")


@needs_sandbox
def test_a_schedule_keeps_a_blob_and_publishes_an_app(harness, server, archive):
    words = ["schedule", "add", "0 9 * * MON-FRI", "Report", "--zone", "Asia/Tokyo"]
    assert "09:00 Asia/Tokyo" in harness.cli(*words).stdout
    served = harness.serve()
    code = "blobs.put('a/b', 'Figures'); open('index.html', 'wb').write(blobs.get('a/b'))"
    server.script(Code(code), Code("schedule.create('0 0 * * *', 'More'); done(publish('report'))"))
    archive.store.database.execute(schedules.update().values(due=time.time() - 86400 * 9))

    [session] = wait_until(lambda: served.http.get("/v1/sessions").json())
    [ended] = wait_until(lambda: served.log_of(session["id"], "turn_ended"))
    host = {"Host": httpx2.URL(ended["answer"]).netloc.decode()}
    assert (
        served.http.get("/", headers=host).text
        == served.http.get("/v1/blobs/a/b").text
        == "Figures"
    )
    assert served.client("wrong").get("/", headers=host).status_code == 303
    listed = json_lines(harness.cli("schedule", "list", "--json").stdout)
    assert {each["task"]: each["last"] for each in listed} == {
        "Report": session["id"],
        "More": None,
    }
    assert min(each["due"] for each in listed) > time.time()


@needs_sandbox
async def test_a_profile_changes_the_sandbox_and_the_network_needs_consent(harness, server):
    profiles = {"light": {"max_memory": "256M"}, "heavy": {"max_memory": "2G"}}
    profiles["online"] = {"network": True}
    large = Code("import time; held = b'x' * 400_000_000; time.sleep(1.5); del held; print(n)")
    steps = [
        Code("n = 6; sandbox"),
        large,
        Code("sandbox.use('online')"),
        Code("sandbox.use('heavy')"),
    ]

    first = await harness.run(*steps, large, "Done.", profiles=profiles, profile="light")

    listed, killed, refused, _, held = harness.outputs()
    assert "heavy: max_memory" in listed and "died" in killed and held == "6"
    assert "--profile" in refused and harness.seen(Requested)[0].need == "sandbox"
    assert "blobs" not in server.requests[0]["messages"][0]["content"]
    await harness.run(large, "Done.", resume=first.session)
    assert harness.outputs()[-1] == "6"


async def test_prime_run_and_the_tui_work_on_a_server(harness, server, monkeypatch):
    served = harness.serve()
    harness.settings = {"server": served.url}
    assert "Set PRIME_TOKEN" in harness.command("Work").stderr
    monkeypatch.setenv("PRIME_TOKEN", TOKEN)
    elsewhere = {"PRIME_SERVER": served.url, "PRIME_HOME": str(harness.workspace / "other")}
    write = Code("open('notes.txt', 'w').write('first line\\n')")
    server.script(Code("n = 6"), "Set.", Code("n"), write, Code("done(n * 7)"))

    *events, result = json_lines(harness.command("Work", "--json").stdout)
    assert (result["answer"], result["steps"], events[0]["session"]) == (
        "Set.",
        2,
        result["session"],
    )
    assert harness.command("Work", "--max-steps=1").returncode == 3
    assert "not a terminal" in harness.cli("--server", served.url).stderr  # and no typo for serve
    shown = harness.cli("sessions", "show", result["session"][:6], env=os.environ | elsewhere)
    assert "Set." in shown.stdout
    rated = harness.cli(
        "sessions", "feedback", result["session"], "good", env=os.environ | elsewhere
    )
    assert (rated.returncode, rated.stderr) == (0, "")  # and no word of learning on this machine
    idle = served.http.post("/v1/sessions", json={}).json()["id"]
    assert "Removed" in harness.cli("sessions", "rm", idle, env=os.environ | elsewhere).stderr
    assert "server decides" in harness.command("Work", "--model=x").stderr
    async with tui(harness, session=result["session"]) as user:
        await user.sees("Set.", "openai/scripted")
        await user.say("/mode ask")
        await user.sees("ask mode")
        await user.say("Go on")
        for code in ("first line", "done(n * 7)"):
            await user.sees("waiting for you", code)
            await user.until(lambda code=code: code in str(user.app.chat.status.request.request))
            await user.say("/allow")
        await user.sees("42", "notes.txt")
        await user.say("/diff")
        await user.sees("+first line")
        await user.press("escape")
        await user.say("/skills")
        await user.sees("cannot be done on a server")
