"""Slack through real Bolt, published apps in real Chromium, and blobs in a real S3 server."""

import contextlib
import json
import os
import subprocess

import boto3
import botocore
import pytest

from support.harness import needs_sandbox, wait_until
from support.model_server import Code
from support.serving import free_port
from support.slack_server import BOT, SlackServer

pytestmark = [pytest.mark.slow, needs_sandbox]

ECHO = """
import os
from websockets.sync.server import serve

def page(connection, request):
    if request.path != "/socket":
        seen = f"Hello {request.headers['X-Prime-User']}, with {request.headers.get('Cookie')}"
        return connection.respond(200, seen)

serve(lambda s: s.send(s.recv() * 2), "127.0.0.1", int(os.environ["PORT"]), process_request=page).serve_forever()
"""  # noqa: E501


def test_a_slack_thread_is_a_session_with_buttons_and_reactions(team, server):
    people = team.store.people
    for name in ("ada", "ben", "cy"):
        people.save(name, slack=f"U{name.upper()}")
    people.save_group("@data", slack="CDATA")
    with contextlib.closing(SlackServer()) as slack:
        team.open(PRIME_MODE="ask", **slack.variables)
        server.script(Code("n = 6 < 7"), "<!channel> & so", "Again.", "In private.\n" + "&" * 579)
        slack.say("UADA", "CDATA", "Not for Prime")
        thread = slack.say("UADA", "CDATA", f"<@{BOT}> Is 6 &lt; 7?")
        slack.say("UADA", "CDATA", f"<@{BOT}> Is 6 &lt; 7?", ts=thread)  # sent twice

        question = slack.next("chat.postMessage")
        slack.press("UCY", question, "Allow")
        assert slack.next("chat.postEphemeral")["user"] == "UCY" and len(server.requests) == 1
        slack.press("UBEN", question, "Allow")
        assert (
            "n = 6 &lt; 7" in str(question)
            and slack.next("chat.update")["text"] == "Allowed by ben."
        )
        answer = slack.next("chat.postMessage")
        assert (answer["text"], answer["thread_ts"]) == ("&lt;!channel&gt; &amp; so", thread)
        item = {"type": "message", "channel": "CDATA", "ts": answer["ts"]}
        slack.event(type="reaction_added", user="UBEN", reaction="-1::skin-tone-2", item=item)
        [session] = team.store.latest(audiences=["@data"])
        assert not wait_until(lambda: team.store.read(session.id, "rated"))[0].event.good
        slack.say("UBEN", "CDATA", "Once more", thread_ts=thread)
        assert slack.next("chat.postMessage")["text"] == "Again."
        said = [each.event.text for each in team.store.read(session.id, "user_message")]
        assert said == ["Is 6 < 7?", "Once more"]

        for user, channel in (("UCY", "CDATA"), ("UADA", "COTHER"), ("USTRANGER", "D2")):
            slack.say(user, channel, f"<@{BOT}> Hello")
            assert slack.next("chat.postEphemeral")["user"] == user
        slack.limited = "&amp;" * 579
        slack.say("UCY", "D1", "Hello")
        parts = [slack.next("chat.postMessage")["text"] for _ in range(2)]
        assert parts == ["In private.\n", "&amp;" * 579] and not slack.limited
        assert sorted(each.audience for each in team.store.latest(among="all")) == ["@data", "cy"]


def test_an_app_opens_in_a_browser_for_its_audience_only(team, tool, tmp_path):
    from playwright.sync_api import sync_playwright

    team.open()
    made = team.attempts(
        "ada",
        team.start("ada"),
        page="os.mkdir('site'), open('site/index.html', 'w').write('<h1>Old</h1>')",
        code=f"open('echo.py', 'w').write({ECHO!r})",
        private="publish('figures', 'site')",
        running="publish('echo', command='python echo.py', port=9000)",
        broken="publish('broken', command='echo No such file; false')",
    )
    later = team.start("ada")
    page = "open('index.html', 'w').write('<h1>Figures</h1>'), publish('figures')"
    assert made["private"] in team.attempts("ada", later, again=page)["again"]
    echo = next(each.id for each in team.store.apps.all(["ada"]) if each.name == "echo")
    team.http["ada"].post(f"/v1/apps/{echo}/share", json={"to": "@data"}).raise_for_status()

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=tool("chromium"))
        pages = {name: browser.new_context().new_page() for name in team.tokens}

        def visit(person, url, token=None):
            (page := pages[person]).goto(url)
            if page.title() == "Log in to Prime" and "not shared" not in page.inner_text("body"):
                assert page.url.startswith("http://localhost:")
                page.screenshot(path=tmp_path / "login.png")
                page.get_by_label("Your token").fill(token or team.tokens[person])
                with page.expect_navigation():
                    page.get_by_role("button").click()
            return page.inner_text("body")

        assert "token is wrong" in visit("ada", made["private"], "a guess")
        assert visit("ada", made["private"]) == "Figures"
        assert "No such file" in visit("ada", made["broken"])
        assert "not shared with you" in visit("ben", made["private"])
        assert "not shared with you" in visit("cy", made["running"])
        assert visit("ben", made["running"]) == "Hello ben, with None"
        assert visit("ada", made["running"]) == "Hello ada, with None"
        talk = """url => new Promise(done => { const s = new WebSocket(url.replace("http", "ws"));
            s.onopen = () => s.send("ab"); s.onmessage = m => done(m.data); s.onerror = () => done("no") })"""  # noqa: E501
        assert pages["ada"].evaluate(talk, f"{made['running']}/socket") == "abab"

        # One app's script gets nothing from another app or from the API, with ada's cookies.
        steal = "url => fetch(url, {credentials: 'include'}).then(r => r.text(), () => 'no')"
        api = team.served.url.replace("127.0.0.1", "localhost")
        assert {pages["ada"].evaluate(steal, x) for x in (made["private"], f"{api}/v1/me")} == {
            "no"
        }
        assert pages["ada"].evaluate("document.cookie") == ""
        visit("ada", made["private"])
        assert pages["ada"].evaluate(talk, f"{made['running']}/socket") == "no"
        team.store.people.revoke(team.store.people.tokens(person="ben")[0].id)
        assert "revoked" in visit("ben", made["running"])


def test_blobs_go_to_s3(team, tool, tmp_path):
    names = ["master.port", "volume.port", "filer.port", "s3.port"]
    ports = {each: free_port() for name in names for each in (name, f"{name}.grpc")}
    keys = {"name": "prime", "credentials": [{"accessKey": "key", "secretKey": "secret"}]}
    (tmp_path / "s3.json").write_text(json.dumps({"identities": [keys | {"actions": ["Admin"]}]}))
    words = [f"-dir={tmp_path}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    words += ["-s3", f"-s3.config={tmp_path}/s3.json", "-s3.port.iceberg=0", "-volume.max=0"]
    words += ["-master.volumeSizeLimitMB=64", "-volume.minFreeSpace=10MiB"]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    s3 = boto3.client(
        "s3", "us-east-1", endpoint_url=url, aws_access_key_id="key", aws_secret_access_key="secret"
    )
    variables = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_ENDPOINT": url}
    variables |= {"AWS_ALLOW_HTTP": "true", "PRIME_BLOBS_URL": "s3://files/prime"}

    def has_bucket():
        with contextlib.suppress(
            botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError
        ):
            return s3.create_bucket(Bucket="files")

    command = [tool("weed"), "server", *words, *(f"-{name}={port}" for name, port in ports.items())]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"HOME": str(tmp_path)}) as weed:
        try:
            team.open(**variables)
            wait_until(has_bucket, 90)
            team.http["ada"].put("/v1/blobs/in/å b.txt", content=b"Up").raise_for_status()
            got = team.attempts(
                "ada",
                team.start("ada"),
                put="blobs.put('out/large', bytes(range(256)) * 40_000)",
                get="blobs.get('in/å b.txt')",
                listed="blobs.list('in/å')",
                missing="blobs.delete('nothing')",
                deleted="blobs.delete('in/å b.txt')",
            )
            keys = [each["Key"] for each in s3.list_objects_v2(Bucket="files")["Contents"]]
            large = team.http["ada"].get("/v1/blobs/out/large").content
        finally:
            weed.kill()

    assert (got["get"], got["listed"]) == ("b'Up'", "{'in/å b.txt': 2}"), got
    assert "no blob" in got["missing"] and keys == ["prime/ada/out/large"]
    assert large == bytes(range(256)) * 40_000
