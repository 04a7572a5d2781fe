"""Prime's own sessions over HTTP, and the server's guards."""

import json
import os
import signal
import threading

import httpx2

from support.harness import TOKEN, wait_until
from support.model_server import Code, deltas


def follow(http, session, until, **headers):
    """Up to an event of that kind."""
    with http.stream("GET", f"/v1/sessions/{session}/events", headers=headers) as response:
        seen = []
        for event in httpx2.EventSource(response):
            seen.append(json.loads(event.data) | {"id_": event.id})
            if seen[-1]["kind"] == until:
                return seen
    raise AssertionError(seen)


def test_a_session_is_started_followed_approved_interrupted_and_rated(harness, server):
    served, listening = harness.serve(), threading.Event()
    http, slow = served.http, Code("import time; time.sleep(600)")
    answer = deltas(lambda: listening.wait(30), {"content": "42"})
    server.script(Code("n = 6"), answer, slow, Code("done(n * 7)"))
    session = http.post("/v1/sessions", json={"task": "Work", "mode": "ask"}).json()["id"]
    at = f"/v1/sessions/{session}"

    def approve(after):
        seen = follow(http, session, "requested", **{"Last-Event-ID": after})
        assert [each["id"] for each in http.get(f"{at}/requests").json()] == [seen[-1]["id"]]
        assert http.post(f"{at}/requests/{seen[-1]['id']}", json={"granted": True}).is_success
        return seen

    first = approve("0")
    threading.Timer(1.5, listening.set).start()
    second = follow(http, session, "turn_ended", **{"Last-Event-ID": first[-1]["id_"]})
    numbers = [each["number"] for each in first + second if "number" in each]
    assert numbers == list(range(1, len(numbers) + 1)) and second[-1]["answer"] == "42"
    assert [each["text"] for each in second if each["kind"] == "delta"] == ["42"]

    http.post(f"{at}/messages", json={"text": "Sleep"})
    asked = approve(second[-1]["id_"])[-1]["id_"]
    assert http.post(f"{at}/interrupt").status_code == 202
    stopped = follow(http, session, "turn_ended", **{"Last-Event-ID": asked})[-1]
    assert stopped["status"] == "interrupted" and http.post(f"{at}/resume").status_code == 202
    approve(stopped["id_"])
    wait_until(lambda: http.get(at).json()["status"] == "done")
    http.post(f"{at}/feedback", json={"good": True})
    wait_until(lambda: served.log_of(session, "rated"))
    assert served.log_of(session, "turn_ended")[-1]["answer"] == "42"


def test_a_shutdown_lets_a_turn_end_and_its_follower_hear_of_it(harness, server):
    served = harness.serve()

    def shut_down():
        served.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "Finishing" in served.log.read_text())

    server.script(deltas(shut_down, {"content": "Done."}))
    session = served.http.post("/v1/sessions", json={}).json()["id"]
    with served.http.stream("GET", f"/v1/sessions/{session}/events") as response:
        served.client(TOKEN).post(f"/v1/sessions/{session}/messages", json={"text": "Work"})
        *_, last = httpx2.EventSource(response)

    assert json.loads(last.data)["answer"] == "Done." and served.process.wait(30) == 0


def test_it_is_closed_to_all_but_its_user(harness, home):
    served = harness.serve(PRIME_TOKEN="", PRIME_SERVE_RATE="60", PRIME_SERVE_HOSTS="prime.test")
    token = (home / "token").read_text()
    http, stranger = served.client(token), served.client("wrong")
    description = http.get("/openapi.json").json()

    for path, methods in description["paths"].items():
        for method in methods:
            status = stranger.request(method, path.replace("{", "").replace("}", "")).status_code
            assert status == (200 if path == "/healthz" else 401), path
    assert stranger.get("/v1/models", headers={"x-api-key": token}).status_code == 200
    hosts = {"prime.test": 200, "localhost:1": 200, "evil.test": 403, "localhost.evil.test": 403}
    assert {x: http.get("/metrics", headers={"Host": x}).status_code for x in hosts} == hosts
    for origin in ("null", "http://evil.test", "http://127.0.0.1:1"):
        assert http.get("/v1/models", headers={"Origin": origin}).status_code == 403
    deep = b'{"messages": [1], "x": %s}' % (b"[" * 300 + b"]" * 300)
    for path in ("/v1/sessions", "/v1/messages"):
        assert http.post(path, content=(b" " * 2**20 for _ in range(65))).status_code == 413
        for junk in (b"{", b"[]", b"\xff", deep, b"[" * 100_000):
            response = http.post(path, content=junk, headers={"Content-Type": "application/json"})
            assert response.status_code in (400, 422) and response.json()["error"]["message"]
    assert "not a folder" in http.post("/v1/sessions", json={"cwd": "nowhere"}).text
    assert "max_time" in http.post("/v1/sessions", json={"max_time": "soon"}).text
    assert http.get(f"/v1/sessions/none?token={token}").status_code == 404
    limited = wait_until(lambda: (r := http.get("/v1/sessions")).status_code == 429 and r)
    assert 0 < int(limited.headers["retry-after"]) <= 60
    assert token not in served.log.read_text() and "Traceback" not in served.log.read_text()
    assert (home / "token").stat().st_mode & 0o777 == 0o600
    assert {"SessionInfo", "TurnEnded", "NewSession"} <= description["components"]["schemas"].keys()
    assert (
        "Choose another --port" in harness.cli("serve", f"--port={served.url.split(':')[2]}").stderr
    )


def test_a_run_on_a_server_goes_on_after_the_server_is_killed_and_started_again(harness, server):
    served = harness.serve()
    server.script(Code("n = 6"), Code("!touch begun; sleep 100"), Code("done(n * 7)"))
    harness.settings, settings = {"server": served.url}, harness.settings
    run = harness.start("Go", env=os.environ | {"PRIME_TOKEN": TOKEN})
    wait_until((harness.workspace / "begun").exists)
    served.process.kill()
    served.process.wait()
    harness.settings = settings
    harness.serve(f"--port={served.url.rpartition(':')[2]}")
    answer, told = run.communicate(timeout=60)

    assert (answer, run.returncode) == ("42\n", 0)
    assert "Trying again" in told and "The server is back" in told
