"""The loop, from a task to its ending."""

import asyncio
import itertools
import json

import pytest

import prime
from prime.agent.history import MessageHistory
from prime.core.events import CellFinished, Checked, Notice, Nudged, Printed, Replied
from support.model_server import Code, call, deltas

FORMATS = pytest.mark.parametrize("cell_format", ["tool", "fenced"])


@FORMATS
async def test_a_task_is_worked_through_cells(harness, workspace, cell_format):
    (workspace / "n.txt").write_text("6")
    cells = [Code("n = int(open('n.txt').read())\nn"), Code("done(n * 7)\nopen('after', 'w')")]
    result = await harness.run(*cells, cell_format=cell_format)

    assert (result.status, result.answer, result.steps, result.tokens) == ("done", "42", 2, 220)
    assert harness.server.last_message().endswith("6")
    assert not (workspace / "after").exists()
    headers = harness.server.requests[0]["headers"]
    assert (headers["x-session-id"], headers["x-turn-type"]) == (result.session, "main")


@FORMATS
async def test_requests_only_grow_and_can_be_rebuilt_from_the_log(harness, cell_format):
    settings = {"cell_format": cell_format, "check": "test -e ok"}
    replies = [
        Code("print('x' * 5000)"),
        Code("1 / 0"),
        "Done?",
        Code("!touch ok"),
        Code("done(1)"),
    ]
    first = await harness.run(*replies, **settings)
    await harness.run("Again.", task="More", resume=first.session, **settings)

    sent = [request["messages"] for request in harness.server.requests]
    ends = [at for at, event in enumerate(harness.events) if isinstance(event, Replied)]
    assert [MessageHistory(harness.events[:end]).all() for end in ends] == sent
    assert all(later[: len(earlier)] == earlier for earlier, later in itertools.pairwise(sent))


async def test_a_kernel_lasts_from_turn_to_turn(harness):
    harness.server.script(Code("n = 6; done('set')"), Code("done(n * 7)"))
    async with harness.client().open() as session:
        await session.run("Set it")
        assert (await session.run("Use it")).answer == "42"


def test_one_call_does_a_task_from_python(harness, workspace):
    harness.server.script("Hello.")

    assert prime.run("Greet", cwd=workspace, **harness.settings).answer == "Hello."


async def test_the_blocking_call_explains_itself_inside_an_event_loop():
    with pytest.raises(prime.PrimeError, match="async with"):
        prime.run("Greet")


async def test_an_example_in_an_answer_does_not_run(harness, workspace):
    answer = "Use this:\n```python\nopen('ran', 'w')\n```"

    assert (await harness.run(Code("1"), answer)).answer == answer
    assert not (workspace / "ran").exists()


async def test_an_example_in_a_first_reply_does_not_run_either(harness, workspace):
    answer = "You could:\n```python\nopen('ran', 'w')\n```\nI have not run it."

    assert (await harness.run(answer)).answer == answer
    assert not (workspace / "ran").exists()


async def test_a_bare_done_gives_the_prose_before_it(harness):
    reply = deltas({"content": "The report."}, call('{"code": "done()"}'))

    assert (await harness.run(reply)).answer == "The report."


async def test_a_check_that_comes_with_a_resume_is_run(harness):
    first = await harness.run("Done.")
    again = await harness.run(
        "Still.", task=None, resume=first.session, check="false", check_attempts=2
    )

    assert again.status == "failed"


async def test_fences_run_for_a_server_that_ignores_tools(harness):
    await harness.run("```python\nprint(1)\n```\n```python\nprint(2)\n```", "Over.")

    assert harness.server.last_message().startswith("1\n[Only the first block was run")


async def test_every_call_of_a_reply_gets_a_result(harness):
    codes = ["print(1)", "done(2)", "print(3)"]
    calls = [call(json.dumps({"code": code}), index=n, id=f"c{n}") for n, code in enumerate(codes)]
    result = await harness.run(deltas(*calls, finish="stop"))

    assert result.answer == "2"
    assert [cell.status for cell in harness.seen(CellFinished)] == ["ok", "ok", "skipped"]


@pytest.mark.parametrize(
    ("reply", "explanation"),
    [
        (deltas({"content": ""}), "empty"),
        (deltas({"content": "The answer is"}, finish="length"), "cut off"),
        (deltas({"content": "```python\nopen('ran', 'w')\n"}, finish="length"), "cut off"),
        (deltas(call("{\"code\": \"open('ran', 'w')"), finish="length"), "cut off"),
        (deltas(call("{code")), "not valid JSON"),
        (deltas(call('{"cmd": "touch ran"}', name="bash")), "only tool"),
    ],
)
async def test_an_unusable_reply_is_explained_to_the_model(harness, workspace, reply, explanation):
    assert (await harness.run(reply, "Fine.")).answer == "Fine."
    assert explanation in harness.server.last_message()
    assert not (workspace / "ran").exists()


async def test_the_model_is_told_of_a_death_and_of_a_timeout(harness):
    cells = [
        "import os; n, g = 6, iter(c for c in 'a')",
        "n = 0; os._exit(1)",
        "!sleep 99",
        "done(n)",
    ]
    result = await harness.run(*map(Code, cells), cell_timeout=0.5)

    *_, death, note = (message["content"] for message in harness.server.requests[2]["messages"])
    assert "kernel died" in death
    assert "back: n: int, os: module" in note
    assert "Gone: g (" in note
    assert "`n = 0; os._exit(1)`" in note
    assert "limit of 0.5 s" in harness.server.last_message(3)
    assert result.answer == "6"


async def test_a_failing_check_goes_back_until_it_passes(harness):
    result = await harness.run("Done.", Code("!touch ok"), "Now.", check="ls ok")

    assert (result.status, result.answer) == ("done", "Now.")
    assert "No such file" in harness.server.last_message(1)
    assert [check.passed for check in harness.seen(Checked)] == [False, True]


async def test_a_check_runs_in_the_workspace_wherever_the_kernel_went(harness):
    code = Code("!touch ok\n%cd /\ndone(1)")

    assert (await harness.run(code, check="ls ok")).status == "done"


@pytest.mark.parametrize("check", ["false", "sleep 99", "no-such-command"])
async def test_a_check_that_never_passes_fails_the_run(harness, check):
    result = await harness.run("A", "B", check=check, check_attempts=2, cell_timeout=1)

    assert (result.status, result.steps) == ("failed", 2)


@pytest.mark.parametrize(
    ("codes", "steps"), [(["1 / 0"], 6), (["!cat missing"], 6), (["1 / 0", "x"], 7)]
)
async def test_the_same_failing_cells_are_nudged_and_then_stopped(harness, codes, steps):
    result = await harness.run(*map(Code, codes * 9))

    assert (result.status, result.steps) == ("failed", steps)
    assert len(harness.seen(Nudged)) == 1
    assert "repeated yourself" in harness.server.last_message(steps - 3)


async def test_polling_goes_on_though_the_cell_fails(harness):
    poll = Code("!sleep 0.01; test -e built")

    assert (await harness.run(*[poll] * 9, "Built.")).status == "done"


async def test_a_model_that_says_nothing_is_given_up_on(harness):
    assert (await harness.run(*[""] * 9)).status == "failed"


@pytest.mark.parametrize(
    "limit",
    [
        {"max_steps": 2},
        {"max_tokens": 2500},
        {"max_cost": 0.028, "prices": {"openai/scripted": [10, 50]}},
    ],
)
async def test_a_limit_stops_the_run_and_a_resume_finishes_it(harness, limit):
    harness.server.window = 100_000  # so that a step counts as about 850 tokens
    stopped = await harness.run(Code("1"), Code("2"), "Over.", **limit)
    resumed = await harness.run(task=None, resume=stopped.session)

    assert (stopped.status, stopped.steps) == ("limit", 2)
    assert (resumed.status, resumed.answer, resumed.steps) == ("done", "Over.", 1)


async def test_the_time_limit_interrupts_a_cell_and_keeps_its_output(harness):
    result = await harness.run(Code("print('so far')\n!sleep 99"), max_time="4s")

    assert result.status == "limit"
    assert harness.seen(CellFinished)[0].output.startswith("so far")


async def test_another_client_steers_and_stops_a_session(harness, workspace):
    async def started(name):
        while not (workspace / name).exists():
            await asyncio.sleep(0.02)

    waits = "n = 1\n!touch first; until test -e go; do sleep 0.02; done"
    harness.server.script(Code(waits), Code("!touch second; sleep 99"), Code("done(n)"))
    async with harness.client().open() as session:
        turn = asyncio.create_task(session.run("Start"))
        await started("first")
        harness.client().send(session.id, "Use tabs")
        (workspace / "go").touch()
        await started("second")
        harness.client().stop(session.id)

        assert (await turn).status == "interrupted"
        assert harness.server.last_message() == "Use tabs"
        assert (await session.run()).answer == "1"


async def test_cancelling_a_run_leaves_a_whole_log(harness):
    harness.server.script(Code("!echo begun; sleep 99"))
    client, replied = harness.client(), asyncio.Event()

    def watch(news):
        if isinstance(news, Printed):
            replied.set()

    async with client.open(on_event=watch) as session:
        turn = asyncio.create_task(session.run("Start"))
        await replied.wait()
        turn.cancel()
        with pytest.raises(asyncio.CancelledError):
            await turn

    statuses = [r.event.status for r in client.events(session.id) if hasattr(r.event, "status")]
    assert statuses == ["interrupted"] * 2


async def test_instructions_come_from_the_workspace_and_its_parents(harness, workspace):
    (workspace.parent / "CLAUDE.md").write_text("Outer $rule")
    (workspace / "AGENTS.md").write_bytes(b"\xef\xbb\xbfInner\r\nrule\r\n")
    (workspace / "CLAUDE.md").write_text("Passed over")
    await harness.run("Read.")

    system = harness.server.requests[0]["messages"][0]["content"]
    assert system.index(":\nOuter $rule") < system.index(":\nInner\nrule")
    assert "Passed over" not in system


@pytest.mark.parametrize(
    ("content", "reason"),
    [(b"\x89PNG\0\0", "UTF-8"), (b"x" * 300_000, "Shorten")],
    ids=["binary", "long"],
)
async def test_instructions_that_cannot_be_used_are_refused(harness, workspace, content, reason):
    (workspace / "AGENTS.md").write_bytes(content)

    with pytest.raises(prime.PrimeError, match=reason):
        await harness.run("unused")


async def test_instructions_that_link_to_a_secret_are_refused(harness, workspace):
    (workspace.parent / "id_rsa").write_text("secret")
    (workspace / "AGENTS.md").symlink_to("../id_rsa")

    with pytest.raises(prime.PrimeError, match="outside its folder"):
        await harness.run("unused")


async def test_a_small_model_gets_solved_examples_and_the_user_a_warning(harness):
    await harness.run("Hi.", model="openai/tiny-0.5B")

    request = harness.server.requests[0]
    assert "tools" not in request
    assert request["messages"][2]["content"].startswith("```python")
    assert "try-out" in harness.seen(Notice)[0].text
