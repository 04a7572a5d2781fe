"""Sampling and training through Tinker's SDK, against a mock of its API. No weights exist."""

import re
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from prime.core.adapters import Adapter
from prime.core.events import Sampled
from prime.core.home import Home
from prime.core.settings import Settings
from prime.models.base import ModelError
from prime.models.model import Model
from prime.models.selection import ModelAddress
from prime.training.readiness import examine
from prime_trainer.episodes import (
    Recipe,
    Sample,
    Thread,
    TinkerServer,
    TrainerError,
    TrainingEpisode,
    TrainingJob,
)
from prime_trainer.tinker_api.checkpoints import read_checkpoints
from support.harness import json_lines, needs_sandbox
from support.tinker_server import LOGPROB, TAUGHT, TinkerMock
from support.tiny_model import EXAMPLES, chat, make_tokenizer

ADAPTER = "0123456789ab"
KEY = "tml-a-key-for-tests"


@pytest.fixture
def tinker(tmp_path, harness, monkeypatch):
    folder = tmp_path / "tokenizer"
    monkeypatch.setenv("TINKER_API_KEY", KEY)
    monkeypatch.setenv("CLOUDFLARE_ACCESS_CLIENT_SECRET", "for-another-site")
    with TinkerMock(str(folder), make_tokenizer(folder)) as mock:
        monkeypatch.delenv("TINKER_BASE_URL", raising=False)
        harness.settings |= {"model": f"tinker/{folder}", "base_url": mock.url}
        yield mock
        mock.shutdown()


@pytest.fixture
def job(tinker, home):
    server = TinkerServer(tinker.url, None, tinker.model, patience=20)
    recipe = Recipe(("rewards", "hints", "examples"), 1e-4)
    target = str(home / "adapters" / ADAPTER)
    return TrainingJob(tinker.model, None, target, 0, recipe, examples=EXAMPLES, server=server)


def fit(job, folder):
    from prime_trainer.fit import fit

    return list(fit(job, folder, lambda: False))


async def connected(tinker, url, key=None):
    model = Model(ModelAddress.of(f"tinker/{tinker.model}", url, key), Settings(), Home.find())
    await model.connect(lambda _: None)
    return model


async def test_nothing_is_sent_until_the_user_names_a_server_and_allows_training(
    tinker, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="Set base_url"):
        patch.setenv("TINKER_BASE_URL", tinker.url)  # where the SDK would go by itself
        await connected(tinker, None)
    assert not tinker.requests

    model = await connected(tinker, tinker.url)

    refusal = await examine(model, Settings())
    assert not refusal.able and f"{tinker.url}. To allow it, set train_upload" in refusal.text
    assert (await examine(model, Settings(train_upload=True))).able
    assert KEY not in tinker.keys  # as this server is not the provider's own


async def test_a_refused_key_is_named_and_not_shown(tinker):
    tinker.intercept = lambda route: route == "client/config" and (401, f"{KEY} is revoked")

    with pytest.raises(ModelError, match=r"\$TINKER_API_KEY is revoked.*Check TINKER_API_KEY"):
        await connected(tinker, tinker.url, "TINKER_API_KEY")

    assert KEY in tinker.keys and "for-another-site" not in tinker.keys


def test_each_objective_sends_its_gradient_for_the_agents_own_tokens(tinker, job, tmp_path):
    def episode(first, outcome, logprobs, hinted=None):
        samples = [Sample([first, 3], [4, 5], logprobs), Sample([6], [7], [LOGPROB])]
        return TrainingEpisode([Thread(samples, hinted)], outcome)

    episodes = [
        episode(10, 1, [LOGPROB, LOGPROB - 1]),  # Its second token is past the clip.
        episode(11, 0, [LOGPROB] * 2),
        episode(12, None, [LOGPROB] * 2, chat("Use tabs.")),
    ]

    fit(replace(job, episodes=episodes, examples=EXAMPLES[1:]), tmp_path)

    [(loss, rows)] = tinker.batches
    *turns, example = sorted(rows, key=lambda row: (len(row["advantages"]), row["advantages"][1]))
    places = 3 * 3 + len("Six.") + 1
    hint = TAUGHT - LOGPROB
    assert loss == "importance_sampling"
    assert [list(row["target_tokens"]) for row in turns] == [[3, 4, 5, 6, 7]] * 3
    assert [list(row["advantages"] * places) for row in turns] == [
        pytest.approx(each)
        for each in ([0, -1, -1, 0, -1], [0, 1, 0, 0, 1], [0, hint, hint, 0, hint])
    ]
    taught = example["advantages"] != 0
    assert tinker.tokenizer.decode(example["target_tokens"][taught].tolist()) == "Six.</s>"
    assert example["advantages"][taught] == pytest.approx(1 / places)
    assert set(example["logprobs"][taught]) == {LOGPROB}
    assert not tinker.sent("telemetry")


def test_a_rehearsal_pulls_towards_the_first_weights(tinker, job, tmp_path):
    job = replace(job, examples=EXAMPLES[1:] * 4, recipe=replace(job.recipe, batch=1))

    *_, last = fit(replace(job, rehearsals=EXAMPLES[1:]), tmp_path)

    _, rows = tinker.batches[-1]
    pulls = sorted(float(max(row["advantages"], key=abs)) * 2 * len("Six.$") for row in rows)
    assert pulls == pytest.approx(sorted([1, 4 * (TAUGHT - LOGPROB)])) and last.kl is None


def test_a_round_survives_a_dropped_connection_and_resumes_after_an_outage(
    tinker, job, tmp_path, monkeypatch
):
    monkeypatch.setattr("prime_trainer.fit.SAVE_SECONDS", 0)
    job = replace(job, recipe=replace(job.recipe, batch=1))
    drops = ["drop"]

    def drop_once_and_then_go_silent(route):
        if route == "optim_step" and drops:
            return drops.pop()
        if route == "forward_backward" and tinker.sent("optim_step"):
            threading.Event().wait(60)
            return "drop"
        return None

    tinker.intercept = drop_once_and_then_go_silent
    with pytest.raises(TrainerError, match=r"no answer.*same command to go on"):
        fit(replace(job, server=replace(job.server, patience=2)), tmp_path)
    [saved] = tinker.checkpoints
    tinker.intercept = lambda _: None

    [point] = fit(job, tmp_path)

    [loaded] = tinker.sent("load_weights")
    assert (point.step, len(tinker.sent("optim_step")), drops) == (2, 2, [])
    assert (loaded["path"], loaded["optimizer"]) == (saved, True)
    assert tinker.checkpoints == {
        path for folder in (tmp_path, Path(job.target)) for path in read_checkpoints(folder).paths
    }


async def test_a_session_samples_from_the_adapter_until_the_server_loses_it(
    harness, tinker, job, tmp_path
):
    tinker.reply = lambda _, weights: "Trained." if weights else "Bare."
    fit(job, tmp_path)
    model = await connected(tinker, tinker.url)
    adapter = Adapter(ADAPTER, model.name, tinker.model, model.profile.revision, None)
    adapter.save(Home.find())

    assert (await harness.run(adapter=ADAPTER, learn="ask")).answer == "Trained."
    [sampled] = harness.seen(Sampled)
    assert tinker.tokenizer.decode(sampled.ids) == "Trained.</s>"

    await model.host.forget(adapter)
    with pytest.raises(ModelError, match="Checkpoint not found"):
        await (await connected(tinker, tinker.url, "NO_KEY")).adopt(ADAPTER)


@pytest.mark.slow
@pytest.mark.long
@needs_sandbox
def test_practice_ends_in_a_promotion_and_its_training_is_paid_for(
    harness, tinker, suite, home, monkeypatch
):
    def reply(prompt, weights):
        asked = prompt.rpartition("<s>user")[2]
        knows = weights or "Double it." in asked or "* 2" in asked
        return f"```python\ndone({re.search(r'[0-9]+', asked)[0]}{' * 2' * bool(knows)})\n```"

    tinker.reply = reply
    name = harness.settings["model"]
    home.mkdir(exist_ok=True)
    config = f'model = "{name}"\nbase_url = "{tinker.url}"\nprompt = "short"\n'
    (home / "config.toml").write_text(f'{config}prices = {{ "{name}" = [0, 1] }}')
    words = ["train", suite, "--max-rollouts=60", "--json"]
    assert harness.cli(*words).returncode == 2 and not tinker.sent("asample")
    monkeypatch.setenv("PRIME_TRAIN_UPLOAD", "true")

    [run] = json_lines(harness.cli(*words, timeout=300).stdout)

    assert run["promoted"] and run["cost"] > sum(p["tokens"] for p in run["points"]) / 1e6 > 0
    assert harness.command("Convert 21").stdout == "42\n"
    kept = read_checkpoints(home / "adapters" / run["adapter"])
    assert [each for each in tinker.checkpoints if "sampler" in each] == [kept.sampler]

    spent = harness.cli("train", suite, "--max-cost=0.02", "--no-gate", timeout=300)
    assert "The money for training has run out." in spent.stderr
