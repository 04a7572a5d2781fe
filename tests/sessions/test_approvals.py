"""Requests for more than the sandbox gives, the modes, and trust in a project."""

import asyncio

import pytest

from prime.core import events as e
from prime.core.errors import UsageError
from support.harness import json_lines, needs_sandbox, wait_until, without_sandbox
from support.model_server import Code
from support.screen import tui

pytestmark = needs_sandbox


@pytest.fixture
def beyond(tmp_path):
    (tmp_path / "beyond").mkdir()
    return tmp_path / "beyond"


async def answering(harness, answers, *replies, resume=None, **settings):
    """A run whose requests get these answers, each whether it is granted and its scope."""
    harness.server.script(*replies)
    answers = list(answers)
    with harness.client(wait_for_approval=True, **settings) as client:

        def answer(session):
            for request in client.requests(session):
                client.decide(session, request.id, *answers.pop(0))

        def on_event(news):
            if isinstance(getattr(news, "event", None), e.Requested):
                asyncio.get_running_loop().call_soon(answer, news.session)

        async with client.open(resume, on_event=on_event) as session:
            result = await session.run("Do it")
        harness.events = [record.event for record in client.events(result.session)]
    assert not answers
    return result


@pytest.mark.parametrize("granted", [True, False])
async def test_with_no_sandbox_someone_who_is_there_is_asked_once(harness, monkeypatch, granted):
    without_sandbox(monkeypatch)
    del harness.settings["sandbox"]
    result = await answering(harness, [(granted, "once")], Code("done(1)"))

    assert result.status == ("done" if granted else "error")
    assert "apt install bubblewrap" in harness.seen(e.Requested)[0].why
    if granted:
        assert (await answering(harness, [], Code("done(2)"), resume=result.session)).answer == "2"


async def test_headless_refuses_says_why_and_logs_it(harness, beyond):
    await harness.run(
        Code(f"request(write='{beyond}')"), Code(f"outside('touch {beyond}/a')"), "No."
    )

    assert "Nobody is there to ask" in harness.outputs()[0]
    assert "--allow-write" in harness.outputs()[0]
    assert "--allow-command" in harness.outputs()[1]
    assert [each.need for each in harness.seen(e.Requested)] == ["write", "command"]
    assert {(each.granted, each.by) for each in harness.seen(e.Decided)} == {(False, "nobody")}
    assert not list(beyond.iterdir())


async def test_a_command_is_granted_in_advance_by_whole_words_and_gets_no_shell(harness, beyond):
    commands = [
        f"touch -m {beyond}/a '$(touch {beyond}/b)'",
        f"touch -ma {beyond}/c",
        f"touch -m {beyond}/d ; touch {beyond}/e",
    ]
    cells = [Code(f"outside({command!r})") for command in commands]
    await harness.run(*cells, "Done.", allow_command=["touch -m"])

    assert [path.name for path in beyond.iterdir()] == ["a"]
    first = harness.seen(e.Decided)[0]
    assert (first.granted, first.by) == (True, "settings")


@pytest.mark.parametrize(
    ("scope", "lasts"), [("once", []), ("session", ["turn"]), ("always", ["other", "turn"])]
)
async def test_a_folder_is_granted_for_as_long_as_was_said(harness, beyond, scope, lasts):
    ask, use = Code(f"kept = 7; request(write='{beyond}')"), Code(f"!echo $kept > {beyond}/now")
    first = await answering(harness, [(True, scope)], ask, use, "Done.")
    await harness.run(Code(f"!touch {beyond}/turn"), "Done.", resume=first.session)
    await harness.run(Code(f"!touch {beyond}/other"), "Done.")

    assert (beyond / "now").read_text() == "7\n"
    assert sorted(path.name for path in beyond.iterdir()) == ["now", *lasts]


async def test_a_grant_for_once_ends_with_the_turn_for_daemons_too(harness, server, beyond):
    daemon = f"setsid sh -c 'while :; do date +%N > {beyond}/beat; sleep .05; done' &>/dev/null &"
    server.script(
        *[Code(f"n = 1; request(write='{beyond}')"), Code(f"!{daemon} sleep .3"), "Done."],
        *[Code(f"!touch {beyond}/later\ndone(n)")],
    )
    with harness.client(wait_for_approval=True) as client:
        async with client.open() as session:
            turn = asyncio.create_task(session.run("Go"))
            [request] = await asyncio.to_thread(wait_until, lambda: client.requests(session.id))
            client.decide(session.id, request.id, True)
            await turn
            (beyond / "beat").unlink()
            result = await session.run("Again")

    assert result.answer == "1"
    assert not list(beyond.iterdir())


async def test_the_network_and_a_variable_are_granted_to_a_subagent(harness, server, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "given")
    probe = f"!(echo > /dev/tcp/127.0.0.1/{server.server_port}) 2>/dev/null; echo $? $DEPLOY_TOKEN"
    await answering(
        harness,
        [(True, "once")] * 2,
        Code("print(spawn('Help', name='child').result())"),
        Code(f"before = {probe}\nrequest(network=True, env='DEPLOY_TOKEN', why='to deploy')"),
        Code(f"after = {probe}\ndone([*before, *after])"),
        "Done.",
    )

    assert harness.outputs() == ["['1', '0 given']"]
    assert {(each.agent, each.why) for each in harness.seen(e.Requested)} == {
        ("child", "to deploy")
    }


async def test_primes_own_state_is_never_granted(harness, home, tmp_path):
    cells = [f"request(read='{home}')", f"request(read='{tmp_path}')", f"!cat {home}/log.db"]
    await answering(harness, [(True, "once")], *map(Code, cells), "Done.")

    assert "never granted" in harness.outputs()[0]
    assert "No such file" in harness.outputs()[2]


async def test_plan_mode_reads_and_changes_nothing(harness, workspace, beyond):
    (workspace / "a.txt").write_text("old")
    cells = ["!cat a.txt; echo new > a.txt", f"outside('touch {beyond}/a')", "request(write='.')"]
    settings = {"mode": "plan", "sandbox": "off", "allow_command": ["touch"]}
    first = await harness.run(*map(Code, cells), "A plan.", **settings)

    assert "Plan mode" in harness.server.last_message(0)
    assert harness.outputs()[0].startswith("old") and "Read-only" in harness.outputs()[0]
    assert all("Plan mode changes nothing" in output for output in harness.outputs()[1:])
    assert not list(beyond.iterdir())
    await harness.run(Code("!echo new > a.txt"), "Done.", resume=first.session, mode="auto")
    assert (workspace / "a.txt").read_text() == "new\n"


async def test_ask_mode_runs_only_what_is_approved(harness, workspace):
    answers = [(False, "once", "use b"), (True, "once")]
    await answering(harness, answers, Code("!touch a"), Code("!touch b"), "Done.", mode="ask")

    assert [path.name for path in workspace.iterdir()] == ["b"]
    assert "use b" in harness.outputs()[0]
    with pytest.raises(UsageError, match="needs someone to ask"):
        await harness.run("Never.", mode="ask")


async def test_a_project_counts_once_trusted_and_until_it_changes(harness, workspace):
    (workspace / ".prime").mkdir()
    (workspace / ".prime/config.toml").write_text("check = 'true'")

    async def counts():
        await harness.run("Done.")
        return bool(harness.seen(e.Checked))

    assert not await counts()
    assert "prime approvals trust" in harness.seen(e.Decided)[0].comment
    await answering(harness, [(True, "once")], "Done.")
    assert harness.seen(e.Checked)
    assert not await counts()
    harness.cli("approvals", "trust", check=True)
    assert await counts()
    (workspace / ".prime/config.toml").write_text("check = 'true; true'")
    assert not await counts()


def test_a_detached_run_queues_its_request_and_notifies(harness, server, beyond):
    server.script(Code(f"outside('touch {beyond}/a', 'to see')"), "Done.")
    notify = f"echo $PRIME_STATUS >> {beyond}/told"
    session = harness.command("--detach", "--notify", notify, "Go").stdout.strip()

    def listed():
        return json_lines(harness.cli("approvals", "list", "--json").stdout)

    [request] = wait_until(listed)
    assert (request["session"], request["subject"]) == (session, f"touch {beyond}/a")
    assert (beyond / "told").read_text() == "waiting\n"
    assert not (beyond / "a").exists()
    harness.cli("approvals", "allow", request["id"], "--for", "always", check=True)
    assert harness.cli("sessions", "show", session, "--follow").returncode == 0
    assert (beyond / "a").exists()
    [grant] = listed()
    harness.cli("approvals", "revoke", grant["id"], check=True)
    assert listed() == []


async def test_the_tui_shows_all_of_a_cell_and_takes_each_answer(harness, server, workspace):
    (workspace / ".prime").mkdir()
    (workspace / ".prime/config.toml").write_text("mode = 'ask'")
    hidden = "open('a', 'w')\r# harmless"
    server.script(Code(hidden), Code("!touch b"), Code("!touch c"), Code("!touch d"), "Planned.")
    async with tui(harness, (80, 24)) as user:
        await user.say("Go")
        await user.sees("asks to use the project's settings", "mode = 'ask'")
        await user.say("/allow session")
        await user.sees("asks to run this cell", "open('a', 'w')\\r# harmless", "ask mode")
        await user.say("/deny not that")
        await user.until(
            lambda: "b" in getattr(user.app.chat.status.request.request, "subject", "")
        )
        await user.pilot.pause(0.5)
        await user.press("enter")
        await user.until(lambda: "!touch c" in str(user.app.chat.status.request.request))
        await user.press("escape")
        await user.sees("Stopped by the user")
        await user.misses("Approval")
        await user.say("/mode plan")
        await user.sees("plan mode")
        await user.say("Only plan")
        await user.sees("Read-only file system", "Planned.")

    assert sorted(path.name for path in workspace.iterdir()) == [".prime", "b"]
