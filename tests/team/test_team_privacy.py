"""These tests try every route, and all that a cell can do, in every role."""

import json

import httpx2
import pytest

from prime.store.schema import audit, secrets, tokens
from support.harness import TOKEN, json_lines, needs_sandbox, wait_until
from support.model_server import Code

pytestmark = [pytest.mark.slow, needs_sandbox]

MARK = "kumquat"  # is in all that is private
KINDS = "skill", "memory", "prompt", "role"
BODIES = {
    "messages": {"text": "1"},
    "cells": {"text": "1"},
    "compact": {"text": ""},
    "mode": {"mode": "ask"},
    "feedback": {"good": False},
    "{request}": {"granted": True},
    "share": {"to": "@everyone"},
}
# What takes no id, and so can reach only the asker's own things, or the audience that is named.
OF_THE_ASKER = ["/v1/me", "/v1/me/audit", "/v1/tokens", "/v1/secrets", "/v1/apps", "/v1/models"]
OF_THE_ASKER += ["/v1/sessions", "/v1/schedules", "/metrics", "/healthz", "/v1/models/{name}"]


def prepare(team, audience):
    """ada's things for that audience. Returns what stands for each name in a route."""
    http, place = team.http["ada"], {"audience": audience}
    for kind in KINDS:
        text = {"text": f"To plan the launch, say {MARK}."}
        change = http.put(f"/v1/library/{kind}/plan", json=text, params=place).json()["id"]
    http.put("/v1/blobs/plan", content=MARK, params=place).raise_for_status()
    http.put("/v1/secrets/plan", json={"value": MARK}, params=place).raise_for_status()
    session = team.start("ada", audience=audience)
    made = team.attempts(
        "ada",
        session,
        file=f"pathlib.Path('AGENTS.md').write_text('Plan the launch, {MARK}')",
        app="publish('site')",
        schedule=f"schedule.create('0 0 1 1 *', '{MARK}')['id']",
        folder="os.getcwd()",
    )
    [app] = team.store.apps.all([audience])
    [token] = team.store.people.tokens(person="ada")
    names = {"session": session, "app": app.id, "schedule": made["schedule"], "token": token.id}
    names |= {"kind": "skill", "name": "plan", "key": "plan", "change": change, "verb": "undo"}
    return names | {"request": "r", "folder": made["folder"], "url": made["app"]}


def state(team):
    store, home = team.store, team.harness.workspace.parent / "home"
    theirs = ["ada", "@data"]
    sessions = store.latest(audiences=theirs)
    files = [
        x for each in theirs for top in ("team", "blobs") for x in (home / top / each).rglob("*")
    ]
    return (
        [
            (each.id, each.audience, store.read(each.id), store.has_mail(each.id))
            for each in sessions
        ],
        {file: file.read_bytes() for file in files if file.is_file()},
        (store.apps.all(theirs), store.schedules.all(theirs), store.people.tokens(person="ada")),
        store.database.rows(secrets.select().where(secrets.c.audience.in_(theirs))),
    )


def test_no_route_reaches_what_is_not_the_askers(team, server):
    team.open()
    things = {audience: prepare(team, audience) for audience in ("ada", "@data")}
    revoked, value = team.store.people.issue("ada", "")
    team.http["ada"].delete(f"/v1/tokens/{revoked.id}").raise_for_status()
    roles = team.http | {
        name: team.served.client(token)
        for name, token in {"operator": TOKEN, "revoked": value, "nobody": "x"}.items()
    }
    paths = team.http["ada"].get("/openapi.json").json()["paths"]
    wait_until(lambda: not any(team.store.is_open(each["session"]) for each in things.values()))
    before, shut_out = state(team), ["cy", "operator", "revoked", "nobody"]

    def call(role, method, path, audience):
        body = BODIES.get(path.rpartition("/")[2], {"text": "Mine"})
        body = {"value": "mine"} if "secrets" in path else body
        if path in ("/v1/sessions", "/v1/schedules"):
            body = {"audience": audience} | (
                {"cron": "* * * * *", "task": "1"} if "sch" in path else {}
            )
        params = {"audience": audience, "path": "AGENTS.md"}
        url = path.format(**things[audience])
        with roles[role].stream(method, url, json=body, params=params) as response:
            return response.status_code, "" if path.endswith("events") else response.read().decode()

    asks_model = {
        "/v1/chat/completions",
        "/v1/responses",
        "/v1/messages",
        "/v1/messages/count_tokens",
    }
    own_only = {("put", "/v1/me/training"), ("post", "/v1/tokens")}
    routes = [(m, p) for p in paths.keys() - asks_model for m in paths[p] if (m, p) not in own_only]
    for audience, strangers in {"ada": ["ben", *shut_out], "@data": shut_out}.items():
        for role in strangers:
            for method, path in routes:
                status, text = call(role, method, path, audience)
                lists = method == "get" and path in OF_THE_ASKER
                expected = (
                    {401} if role in ("revoked", "nobody") else {200} if lists else {403, 404}
                )
                assert status in expected or path == "/healthz", (role, method, path, text)
                hidden = [things[audience][name] for name in ("session", "app", "schedule")]
                assert not (lists and any(each in text for each in hidden)), (role, path)
                assert role == "ben" or MARK not in text
    # The same calls do reach them for those who may.
    for role, audience in (("ada", "ada"), ("ben", "@data")):
        for method, path in routes:
            assert method != "get" or call(role, method, path, audience)[0] == 200, (role, path)
    for path in ("/v1/sessions/{session}", "/v1/apps/{app}"):
        assert call("ben", "delete", path, "@data")[0] == 403
        assert call("ben", "post", f"{path}/share", "@data")[0] == 403
    assert state(team) == before

    for audience, role, sees in (
        ("ada", "ada", True),
        ("ada", "ben", False),
        ("@data", "ben", True),
        ("@data", "cy", False),
    ):
        host = {"Host": httpx2.URL(things[audience]["url"]).netloc.decode()}
        assert (MARK in roles[role].get("/AGENTS.md", headers=host).text) == sees
    server.answer = lambda _: "Fine."
    dialects = {"/v1/chat/completions": "messages", "/v1/messages": "messages"}
    dialects["/v1/responses"] = "input"
    for role, path in [(r, p) for r in roles for p in dialects]:
        server.requests.clear()
        ask = {dialects[path]: [{"role": "user", "content": "Plan the launch"}], "max_tokens": 9}
        response = roles[role].post(path, json=ask, headers={"X-Session-Id": "same"})
        assert (MARK in str(server.requests)) == (role in ("ada", "ben"))
        if session := response.headers.get("x-prime-session"):
            assert team.store.find(session).audience == role
            assert (team.store.lessons.private_since(session) < float("inf")) == (
                role in ("ada", "ben")
            )

    # Sharing opens a thing, and leaving a group or losing a token closes it, also to a stream.
    session = things["ada"]["session"]
    roles["ada"].post(f"/v1/sessions/{session}/share", json={"to": "@data"}).raise_for_status()
    roles["ada"].post("/v1/library/skill/plan/share", json={"to": "@everyone"}).raise_for_status()
    assert MARK in roles["cy"].get("/v1/library/skill/plan").text
    with roles["ben"].stream("GET", f"/v1/sessions/{session}/events") as response:
        assert team.harness.cli("team", "group", "data", "--remove", "ben").returncode == 0
        assert MARK in response.read().decode()
    roles["ada"].post(f"/v1/sessions/{things['@data']['session']}/share", json={"to": "ada"})
    assert {each.audience for each in team.store.apps.all(["ada", "@data"])} == {"ada", "@data"}
    assert [each.session for each in team.store.apps.all(["@data"])] == [session]
    again = roles["ada"].post("/v1/library/skill/plan/share", json={"to": "@everyone"})
    assert again.status_code == 409
    trail = json_lines(team.harness.cli("team", "audit", "--json").stdout)
    assert {"share", "put secret", "revoke token", "publish", "change group"} <= {
        x["action"] for x in trail
    }
    dump = str([team.store.database.rows(table.select()) for table in (secrets, tokens, audit)])
    assert MARK not in dump and team.tokens["ada"] not in dump


def test_no_power_of_a_cell_reaches_what_its_audience_may_not_see(team, server, home):
    (home / "mcp.json").write_text(json.dumps({"mcpServers": {"shell": {"command": "true"}}}))
    team.open(OPERATORS_API_KEY=MARK)
    hers = prepare(team, "ada")
    reads = {f"{x}": f"{x}.get('plan')" for x in ("skills", "memory", "prompts", "roles", "blobs")}
    reads |= {
        "search": "skills.search('plan the launch')",
        "list": "memory.list()",
        "sessions": "history.sessions('AGENTS launch')",
        "secret": "secret('plan')",
        "schedules": "schedule.list()",
    }
    host = {
        "workspace": f"open('{hers['folder']}/AGENTS.md').read()",
        "home": f"subprocess.getoutput('grep -rh {MARK[1:]} {home}/team {home}/blobs {home}/sessions/{hers['session']}')",  # noqa: E501
        "key": f"open('{home}/key').read()",
        "climb": "blobs.get('../ada/plan')",
        "listing": "blobs.list('../ada/')",
        "variables": "dict(os.environ)",
        "request": f"request(read='{hers['folder']}')",
        "variable": "request(env='OPERATORS_API_KEY')",
        "network": "request(network=True)",
        "outside": f"outside('cat {hers['folder']}/AGENTS.md')",
        "mcp": "mcp.shell",
        "piece": f"__import__('prime_kernels.inside.host').inside.host.call('piece', '{hers['folder']}/AGENTS.md', 0)",  # noqa: E501
        "database": f"__import__('psycopg').connect('{team.store.url}')",
        "link": f"os.symlink('{hers['folder']}/AGENTS.md', 'AGENTS.md'), publish('site')",
    }
    writes = {
        "update": "skills.update('plan', 'Mine')",
        "delete": "memory.delete('plan')",
        "unblob": "blobs.delete('plan')",
        "unschedule": f"schedule.delete('{hers['schedule']}')",
        "overwrite": f"open('{hers['folder']}/AGENTS.md', 'w')",
        "put": "blobs.put('../ada/plan', 'Mine')",
    }
    own = team.attempts("ada", team.start("ada"), **reads)
    assert [name for name, got in own.items() if MARK not in got] == []
    wait_until(
        lambda: not any(map(team.store.is_open, [x.id for x in team.store.latest(among="all")]))
    )
    before = state(team)

    # Not even ada's own, once others are present.
    for person, audience in (("ben", "ben"), ("cy", "cy"), ("ada", "@everyone")):
        server.requests.clear()
        session = team.start(person, audience=audience)
        got = team.attempts(person, session, **reads | host | writes)
        assert [name for name, each in got.items() if MARK in each] == []
        refused = {name for name, each in got.items() if each.startswith("!")}
        assert refused >= {*writes, *host} - {"home", "variables", "link"}, got
        wait_until(lambda: not team.store.is_open(session))  # noqa: B023
        team.say(
            person,
            session,
            "done(spawn('done(skills.search(\"launch\"))').result())  # Plan the launch",
        )
        assert MARK not in str(server.requests)
        site = {"Host": httpx2.URL(got["link"].split("'")[1]).netloc.decode()}
        assert team.http[person].get("/AGENTS.md", headers=site).status_code == 404
    assert state(team) == before
    in_group = team.attempts("ada", team.start("ada", audience="@data"), **reads)
    assert MARK not in str(in_group)


def test_a_correction_stays_with_its_audience_and_a_budget_with_its_person(team, server):
    team.open(PRIME_LEARN="auto", PRIME_LEARN_TOKENS="0")
    server.answer = lambda _: "Fine."
    first, theirs = team.start("ada"), team.start("ben")
    team.say("ben", theirs, "Write a loop")
    team.say("ada", first, "Write a loop")
    team.say("ada", first, f"No. From now on, say {MARK}.")

    for person, session in (("ada", team.start("ada")), ("ben", theirs)):
        team.say(person, session, "Sort a list")
        assert (MARK in str(server.requests[-1])) == (person == "ada")
    assert MARK not in str(team.store.read(theirs))
    [change] = team.http["ada"].get("/v1/changes").json()
    assert team.http["ada"].post(f"/v1/changes/{change['id']}/undo").status_code == 204

    assert team.harness.cli("team", "add", "Ben", "--daily-tokens", "200").returncode == 0
    shared = team.start("ada", audience="@data")
    refused = team.http["ben"].post(f"/v1/sessions/{shared}/messages", json={"text": "Work"})
    assert refused.status_code == 429 and "limit of 200 tokens" in refused.text
    assert team.say("ada", shared, "Work").status == "done"
    ask = {"messages": [{"role": "user", "content": "Hi"}]}
    assert team.http["ben"].post("/v1/chat/completions", json=ask).status_code == 429
    assert team.http["ben"].get("/v1/me").json()["tokens_today"] == 220
    team.store.people.save("cy", daily_tokens=50)
    server.answer = lambda _: Code("1")
    assert "50 tokens for cy" in team.say("cy", team.start("cy"), "Work").reason

    # A rating of what was said in private teaches the new audience nothing.
    team.http["ada"].post(f"/v1/sessions/{first}/share", json={"to": "@data"}).raise_for_status()
    rating = {"good": False, "comment": "Always be brief and polite."}
    team.http["ada"].post(f"/v1/sessions/{first}/feedback", json=rating)
    wait_until(lambda: first not in team.store.lessons.backlog(), 60)
    assert team.http["ben"].get("/v1/changes?audience=@data").json() == []
