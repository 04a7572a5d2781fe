"""Workers that die, freeze and stop, and schedules among them."""

import contextlib
import random
import signal
import time
from pathlib import Path

import psycopg
import pytest
import sqlalchemy as sa

from prime.store.database import Database
from prime.store.schema import schedules, sessions
from support.harness import needs_sandbox, wait_until
from support.model_server import Code
from support.postgres import PGBOUNCER, pgbouncer
from support.team import Team

pytestmark = [pytest.mark.slow, needs_sandbox]
QUICK = {"PRIME_WORKER_SILENCE": "8"}


def holder(team, session):
    [row] = team.store.database.rows(sessions.select().filter_by(id=session))
    return next(x for x in team.workers if str(row["holder"]).startswith(f"{x.pid} "))


def test_killed_workers_lose_no_message_and_repeat_no_cell(team, server):
    def reply(request):
        """A cell that leaves a mark of its own. One that was lost is not asked for again."""
        said = [each["content"] for each in request["messages"] if each["role"] == "user"]
        waits = sum("Task" in each for each in said) > sum(
            "tool_calls" in each for each in request["messages"]
        )
        mark = f"import time; open('marks', 'a').write('{time.time_ns()} '); time.sleep(0.5)"
        return Code(mark) if waits else "Done."

    team.open(workers=3, **QUICK)
    server.answer, chance = reply, random.Random(0)
    started = [team.start("ada", "Task 0") for _ in range(9)]
    for session in started:
        team.http["ada"].post(
            f"/v1/sessions/{session}/messages", json={"text": "Task 1", "queue": True}
        )
    team.http["ada"].post("/v1/schedules", json={"cron": "0 0 1 1 *", "task": "Task due"})
    for steps in (3, 12):
        wait_until(lambda: len(server.requests) >= steps, 90)  # noqa: B023
        team.workers.pop(chance.randrange(3)).kill()
        team.workers.append(team.worker(**QUICK))
    team.store.database.execute(schedules.update().values(due=time.time()))

    wait_until(lambda: all(len(team.endings(each)) >= 2 for each in started), 100)
    for session in started:
        file = Path(team.store.find(session).workspace, "marks")
        marks = file.read_text().split() if file.exists() else []
        cells = [each.event.status for each in team.store.read(session, "cell_finished")]
        # One that a kill cut off may or may not have left its mark.
        assert len(cells) == 2 and {*cells} <= {"ok", "lost"}
        assert cells.count("ok") <= len(set(marks)) == len(marks) <= 2
        assert [x.event.text for x in team.store.read(session, "user_message")] == [
            "Task 0",
            "Task 1",
        ]
        assert [each.status for each in team.endings(session)] == ["done", "done"]
    [fired] = [each.id for each in team.store.latest(audiences=["ada"]) if each.id not in started]
    assert wait_until(lambda: team.endings(fired))[0].status == "done"


def test_a_frozen_worker_is_replaced_and_can_write_no_more(team, server):
    team.open(workers=2, **QUICK)
    session = team.start("ada")
    team.say("ada", session, "n = 6")
    frozen = []

    def reply(_):
        if frozen:
            return Code("done(n * 7)")
        frozen.append(holder(team, session))
        frozen[0].send_signal(signal.SIGSTOP)
        return Code("open('late', 'w')")

    server.answer = reply
    assert team.say("ada", session, "Work").answer == "42"
    wait_until(lambda: not team.store.is_open(session))
    log = team.store.read(session)
    frozen[0].send_signal(signal.SIGCONT)
    for worker in team.workers:
        worker.terminate()

    assert [worker.wait(60) for worker in team.workers] == [0, 0]
    assert team.store.read(session) == log
    assert not Path(team.store.find(session).workspace, "late").exists()


def test_a_stopped_worker_hands_its_turn_on(team, server):
    team.open(PRIME_SERVE_GRACE="0.5")
    server.script(Code("n = 6; open('begun', 'w'); import time; time.sleep(600)"), Code("done(n)"))
    session = team.start("ada", "Work")
    wait_until(Path(team.store.find(session).workspace, "begun").exists, 60)
    team.workers[0].terminate()
    team.worker()

    assert wait_until(lambda: team.endings(session)[1:], 60)[0].answer == "6"


def test_a_turn_outlasts_an_outage_of_the_database(team, server):
    team.open(**QUICK)
    server.script(Code("open('begun', 'w'); import time; time.sleep(2)"), "Done.")
    session = team.start("ada", "Work")
    wait_until(Path(team.store.find(session).workspace, "begun").exists, 60)
    root, _, name = team.store.url.rpartition("/")

    with psycopg.connect(f"{root}/postgres", autocommit=True) as admin:
        admin.execute(f"alter database {name} allow_connections false")
        admin.execute(
            "select pg_terminate_backend(pid) from pg_stat_activity where datname = %s", [name]
        )
        assert name not in team.served.client("wrong").get("/v1/me").text
        time.sleep(5)
        admin.execute(f"alter database {name} allow_connections true")

    assert wait_until(lambda: team.endings(session), 60)[0].answer == "Done."
    server.script("Again.")
    assert team.say("ada", session, "More").answer == "Again."
    server.script("Once more.")
    assert team.say("ada", team.start("ada"), "New").answer == "Once more."
    # Its heartbeat may come back a moment after its work does.
    wait_until(lambda: "prime_workers 1" in team.http["ada"].get("/metrics").text, 20)


def test_a_stopping_worker_keeps_a_turn_that_ends_within_its_grace(team, server):
    team.open(workers=2, PRIME_WORKER_SILENCE="5")
    server.script(Code("open('begun', 'w'); import time; time.sleep(8); done('Slept')"))
    session = team.start("ada", "Work")
    wait_until(Path(team.store.find(session).workspace, "begun").exists, 60)
    holder(team, session).terminate()

    assert wait_until(lambda: team.endings(session), 60)[0].answer == "Slept"


def test_a_team_works_through_pgbouncer(harness, new_database, tool, monkeypatch):
    tool(PGBOUNCER)
    with pgbouncer(new_database()) as url, contextlib.closing(Team(harness, url)) as team:
        monkeypatch.setenv("PRIME_DATABASE_URL", url)
        team.open()
        session = team.start("ada")

        assert [team.say("ada", session, f"done({n} * 7)").answer for n in (1, 6)] == ["7", "42"]


def test_the_options_in_a_databases_url_hold(new_database, tmp_path):
    url = f"{new_database()}?options=-c%20statement_timeout%3D77s"
    with contextlib.closing(Database(tmp_path, url)) as database:
        assert database.value(sa.text("SHOW statement_timeout")) == "77s"
        assert database.value(sa.text("SHOW idle_in_transaction_session_timeout")) == "30s"
