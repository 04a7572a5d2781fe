"""Budgets hold, and an agent that gets nowhere is stopped."""

import asyncio
import itertools
import json

import pytest

from prime.core.events import Nudged, Spent
from support.model_server import Code, deltas

PRICES = {"openai/scripted": [1.0, 100.0]}  # so 10,000 tokens of a reply cost a dollar


def greedy(request):
    """As long a reply as it may give."""
    written = min(request.get("max_tokens", 2000), 2000)
    read = len(json.dumps(request["messages"])) // 4
    return deltas({"content": "A."}, usage={"prompt_tokens": read, "completion_tokens": written})


@pytest.mark.parametrize(
    ("words", "variables"),
    [
        (["run", "Go", "--max-cost=0.000001"], {}),
        (["run", "Go", "--max-cost=1", "--detach"], {}),
        (["run", "Go"], {"PRIME_DAILY_COST": "1"}),
        (["serve", "--port=0"], {"PRIME_DAILY_COST": "1"}),
        (["eval", "house", "--max-cost=1"], {}),
    ],
)
def test_a_limit_on_cost_needs_a_price(harness, monkeypatch, words, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    refused = harness.cli(
        *words, "--model=openai/scripted", f"--base-url={harness.server.url}", timeout=100
    )

    assert (refused.returncode, harness.server.requests) == (2, [])
    assert 'prices."openai/scripted" = [' in refused.stderr


async def test_a_model_that_a_cell_names_needs_a_price_too(harness):
    await harness.run(Code("ask('Hi', model='openai/other')"), "Done.", max_cost=9, prices=PRICES)

    assert "price of openai/other is unknown" in harness.outputs()[0]
    assert len(harness.server.requests) == 2


async def test_a_request_that_cannot_be_paid_for_is_not_sent(harness):
    result = await harness.run("unused", max_cost=0.000001, prices=PRICES)

    assert (result.status, result.cost, harness.server.requests) == ("limit", 0, [])


@pytest.mark.parametrize("limit", ["max_cost", "daily_cost"])
async def test_requests_side_by_side_stay_within_the_limit(harness, limit):
    harness.server.script_by_task(Do=[Code("ask_many(['Hi'] * 50)"), "Done."])
    main = harness.server.answer
    harness.server.answer = lambda r: (greedy if r["headers"]["x-turn-type"] == "side" else main)(r)
    result = await harness.run(prices=PRICES, **{limit: 0.9})

    assert result.status == "limit"
    assert 0.85 < result.cost <= 0.9


async def test_a_reply_is_capped_though_the_model_has_no_known_longest(harness):
    await harness.run("Done.", prices=PRICES, max_cost=1.2)

    assert 11_000 < harness.server.requests[0]["max_tokens"] < 12_000


async def test_sessions_side_by_side_stay_within_the_days_limit(harness):
    harness.server.answer = greedy
    runs = [harness.run(prices=PRICES, daily_cost=0.5) for _ in range(4)]
    results = await asyncio.gather(*runs)

    assert 0.45 < sum(result.cost for result in results) <= 0.5


async def test_proxied_requests_stay_within_the_days_limit(harness, home):
    home.mkdir()
    (home / "config.toml").write_text('daily_cost = 0.5\nprices."openai/scripted" = [1, 100]')
    harness.server.answer, http = greedy, harness.serve().http
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    posts = [asyncio.to_thread(http.post, "/v1/chat/completions", json=body) for _ in range(6)]

    assert {reply.status_code for reply in await asyncio.gather(*posts)} == {200, 429}
    assert 0.45 < sum(each.cost for each in harness.client().usage()) <= 0.5


async def test_a_stream_that_breaks_off_is_counted(harness):
    broken = deltas({"content": "x" * 4000}, finish=None, then="drop")
    result = await harness.run(broken, "Done.", prices=PRICES)

    assert [each.output_tokens for each in harness.seen(Spent)] == [1000, 10]
    assert result.cost > 0.1


@pytest.mark.parametrize(
    "cells",
    [
        ["print('same')"],
        ["print('a')", "!ls"],
        ["import time; print(f'1 failed in {time.time()}s')"],
    ],
)
async def test_an_agent_that_repeats_itself_is_nudged_and_then_stopped(harness, cells):
    replies = itertools.cycle(map(Code, cells))
    harness.server.answer = lambda _: next(replies)
    result = await harness.run(max_steps=200)

    assert (result.status, result.steps <= 8) == ("failed", True)
    assert len(harness.seen(Nudged)) == 1


@pytest.mark.parametrize(
    "cell", ["print(job.exit_code)", "job.stop(); time.sleep(0.01)", "job.stop(); n += 1"]
)
async def test_an_agent_that_waits_or_makes_progress_goes_on(harness, cell):
    start = Code("import time; n = 0; job = background('sleep 99')")
    result = await harness.run(start, *[Code(cell)] * 15, "Built.")

    assert (result.status, harness.seen(Nudged)) == ("done", [])


async def test_polling_that_never_ends_is_stopped_at_last(harness):
    harness.server.answer = lambda _: Code("import time; time.sleep(0)")
    result = await harness.run(max_steps=200)

    assert (result.status, result.steps) == ("failed", 100)
