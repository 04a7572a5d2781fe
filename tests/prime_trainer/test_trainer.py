"""The trainer's arithmetic, against plain references and TRL, on a tiny model."""

import asyncio
import functools
import os
import signal
import subprocess
import sys
import time

import msgspec
import psutil
import pytest
from msgspec.structs import replace

from prime.training.subprocesses import run_trainer
from prime_trainer.episodes import JOB, STATE, Sample, Thread, TrainingEpisode
from support.tiny_model import EXAMPLES, group, make_adapter, make_model
from support.trainer_checks import (
    ALL,
    check_against_a_plain_step,
    gradient,
    job_for,
    mixed_job,
    plain_model,
    rows_of,
    stepper_for,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return make_adapter(model, tmp_path_factory.mktemp("adapter"))


@pytest.mark.parametrize("kind", ["Llama", "Qwen3", "Qwen3_5", "Gemma2", "Gemma4"])
def test_the_packed_step_gives_a_plain_steps_loss_and_gradient(tmp_path, kind):
    job = mixed_job(make_model(tmp_path / "model", kind), tmp_path)
    measures = check_against_a_plain_step(job, stepper := stepper_for(job))

    shares = measures.tokens < sum(len(row.tokens) for row in rows_of(job))
    assert shares == (not stepper.policy.slow_path_notice) == ("Gemma" not in kind)


@pytest.mark.parametrize(
    ("kind", "prefix"),
    [("Llama", "model"), ("Qwen3_5", "model.language_model"), ("Gemma4", "model.language_model")],
)
def test_an_adapter_has_only_the_language_models_layers_under_their_served_names(
    tmp_path, kind, prefix
):
    from safetensors.torch import load_file

    from prime.core.adapters import is_negligible
    from prime_trainer.fit import fit

    model, target = make_model(tmp_path / "model", kind), tmp_path / "new"
    list(fit(job_for(model, target=target), tmp_path, lambda: False))
    assert is_negligible(target)
    job = job_for(model, None, ALL, group([1, 0]), target=target)
    [_] = fit(job, tmp_path, lambda: False)

    keys = load_file(target / "adapter_model.safetensors").keys()
    assert f"base_model.model.{prefix}.layers.1.self_attn.q_proj.lora_B.weight" in keys
    assert all(key.startswith(f"base_model.model.{prefix}.layers.") for key in keys)
    assert not is_negligible(target)


def test_the_engine_takes_the_adapter_of_a_mixture_of_experts(tmp_path):
    from prime.engine.sampler import Sampler
    from prime_trainer.fit import fit

    shape = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    model, target = make_model(tmp_path / "model", "Qwen3Moe", **shape), tmp_path / "new"
    [_] = fit(job_for(model, None, ALL, group([1, 0]), target=target), tmp_path, lambda: False)

    assert Sampler(model).describe(str(target))["window"]


def test_a_group_has_a_step_of_its_own_and_rewards_alone_take_a_lower_rate(model):
    from transformers import AutoTokenizer

    from prime_trainer.batches import plan_batches
    from prime_trainer.rows import lessons, rehearsal_rows

    episodes = [*group([1, 0, 0, 0, 0, 0]), *group([1, 1], seed=1), *group([1, 0], seed=2)]
    examples = [replace(EXAMPLES[1], repeats=8)]
    job = job_for(model, None, ("rewards", "examples"), episodes, examples)

    tokenizer = AutoTokenizer.from_pretrained(model)
    rehearsals = [rehearsal_rows(EXAMPLES[1], tokenizer) for _ in range(8)]

    batches = plan_batches(job, lessons(job, tokenizer), rehearsals)

    sizes = [(len([row for row in each.rows if not row.teacher]), each.rate) for each in batches]
    assert sorted(sizes) == [(2, 3e-4), (4, 1e-3), (4, 1e-3), (6, 3e-4)]
    rehearsed = [[[row] for row in each.rows if row.teacher] for each in batches]
    assert rehearsed == [rehearsals[:4], rehearsals[4:]] * 2


def test_only_as_many_layers_are_run_again_as_memory_demands(tmp_path):
    from prime_trainer.packing import pack

    job = mixed_job(make_model(tmp_path / "model", num_hidden_layers=4), tmp_path)
    policy, runs = stepper_for(job).policy, []
    [whole] = pack(rows_of(job), 9999, branches=True)
    for name, each in policy.model.named_modules():
        if name.endswith("input_layernorm"):
            each.register_forward_pre_hook(lambda *_: runs.append(1))

    for share, again in {1: 0, 0.7: 2, 0: 4}.items():
        policy.tokens_in_memory, runs[:] = int(share * len(whole.tokens)), []
        policy.score(whole)[0].sum().backward()
        assert len(runs) == 4 + again


@pytest.mark.parametrize("kind", ["Llama", "Qwen3_5Text"])
def test_four_bit_weights_give_nearly_the_same_gradient(torch, tmp_path, kind):
    job = mixed_job(make_model(tmp_path / "model", kind, initializer_range=0.02), tmp_path)
    whole, small = stepper_for(job), stepper_for(replace(job, recipe=replace(job.recipe, bits=4)))
    for each in (whole, small):
        each.backward(rows_of(job))

    models = whole.policy.model, small.policy.model
    assert 0.9 < torch.cosine_similarity(*map(gradient, models), dim=0) < 0.9999
    assert small.policy.model.get_memory_footprint() < 0.7 * models[0].get_memory_footprint()


@pytest.mark.long
async def test_two_processes_give_the_update_of_one_and_stop_together(
    torch, model, adapter, tmp_path, monkeypatch
):
    from prime_trainer.fit import fit

    groups = [each for seed in range(100) for each in group([1, 0] * 3, seed=seed)]
    job = job_for(model, adapter, ALL, groups, EXAMPLES * 20, tmp_path / "new")
    job = replace(job, rehearsals=EXAMPLES)
    (two := tmp_path / "two").mkdir()
    (two / JOB).write_bytes(msgspec.msgpack.encode(job))
    exact = "import prime_trainer.devices as d; d.best_dtype = lambda _: d.torch.float32"
    (tmp_path / "sitecustomize.py").write_text(exact)
    monkeypatch.setattr("prime_trainer.devices.best_dtype", lambda _: torch.float32)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    if torch.cuda.device_count() < 2:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    points, alone = [], []

    def on_event(point):
        if not isinstance(point, str):
            points.append(point)
        if len(points) == 3:
            work.cancel()

    work = asyncio.create_task(
        run_trainer(tmp_path / "log", "fit", two, on_event=on_event, processes=2)
    )
    await asyncio.wait([work])
    alone.extend(fit(job, tmp_path, lambda: len(alone) == len(points)))

    assert work.cancelled() and 3 <= len(points) < points[0].steps
    assert [p.loss for p in points] == pytest.approx([p.loss for p in alone], abs=2e-4)
    assert sum(p.tokens for p in points) > sum(p.tokens for p in alone)  # what both compute
    weights = (torch.load(folder / STATE, "cpu")["weights"] for folder in (two, tmp_path))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)  # a tenth of a step


def padded(torch, lists, value=0):
    tensors = [torch.tensor(each) for each in lists]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)


def trl_options(folder):
    off = {"bf16": False, "gradient_checkpointing": False, "report_to": []}
    return {"output_dir": str(folder), "use_cpu": True, **off}


def test_rewards_give_the_loss_and_gradient_of_trls_grpo(torch, model, adapter, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    job = job_for(model, adapter, ("rewards",), group([1, 0, 0, 0.5]))
    rows, stepper = rows_of(job), stepper_for(job)
    config = GRPOConfig(
        epsilon=0.2, epsilon_high=0.28, delta=3, loss_type="bnpo", **trl_options(tmp_path)
    )
    data = Dataset.from_dict({"prompt": ["unused"] * 8})
    trainer = GRPOTrainer(plain_model(job), lambda **_: [], config, data)
    trainer.current_gradient_accumulation_steps = 1
    spread = [dict(zip(row.places, row.logprobs, strict=True)) for row in rows]
    rests = [range(30, len(row.tokens)) for row in rows]
    pairs = list(zip(spread, rests, strict=True))
    inputs = {
        "prompt_ids": padded(torch, [row.tokens[:30] for row in rows]),
        "prompt_mask": torch.ones(4, 30, dtype=torch.long),
        "completion_ids": padded(torch, [row.tokens[30:] for row in rows]),
        "completion_mask": padded(torch, [[1] * len(rest) for rest in rests]),
        "tool_mask": padded(torch, [[int(n in own) for n in rest] for own, rest in pairs]),
        "old_per_token_logps": padded(
            torch, [[own.get(n, 0.0) for n in rest] for own, rest in pairs]
        ),
        "advantages": torch.tensor([row.advantages[0] for row in rows]),
    }
    (wanted := trainer.compute_loss(trainer.model, inputs)).backward()

    assert stepper.backward(rows).loss == pytest.approx(wanted.item(), abs=1e-5)
    torch.testing.assert_close(gradient(stepper.policy.model), gradient(trainer.model))


def test_examples_give_the_loss_and_gradient_of_trls_sft(torch, model, adapter, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    job = job_for(model, adapter, examples=EXAMPLES)
    stepper = stepper_for(job)
    turns = [(each.chat.messages, at) for each in EXAMPLES for at in each.taught]
    data = Dataset.from_list([{"prompt": m[:at], "completion": [m[at]]} for m, at in turns])
    trainer = SFTTrainer(plain_model(job), SFTConfig(**trl_options(tmp_path)), train_dataset=data)
    batch = trainer.data_collator(list(trainer.train_dataset))
    batch["labels"][:, 1:][batch["input_ids"][:, :-1] == 1] = -100  # the line break after the end
    (wanted := trainer.compute_loss(trainer.model, batch)).backward()

    assert stepper.backward(rows_of(job)).loss == pytest.approx(wanted.item(), abs=1e-5)
    torch.testing.assert_close(gradient(stepper.policy.model), gradient(trainer.model))


def test_a_greedy_token_has_the_clip_and_no_weight(torch):
    from prime_trainer.losses import policy_loss

    logprobs = torch.tensor([1.1, 1.1, 1.5, 0.5]).log().requires_grad_()
    greedy, advantages = torch.tensor([False, True, True, True]), torch.tensor([2.0, 2, 2, -2])
    policy_loss(logprobs, torch.zeros(4), greedy, advantages).sum().backward()

    assert logprobs.grad.tolist() == pytest.approx([-2.2, -2, 0, 0])


def test_a_flat_group_teaches_only_by_its_hint(model):
    flat = functools.partial(job_for, model, None, episodes=group([0, 0, 0]))

    assert rows_of(flat(("rewards",))) == []
    assert [(any(r.advantages), bool(r.teacher)) for r in rows_of(flat(ALL))] == [(False, True)] * 3


@pytest.mark.parametrize("vote", [1, -1])
def test_one_live_turn_teaches(model, tmp_path, vote):
    from prime_trainer.fit import fit
    from prime_trainer.packing import pack

    def likelihood(start):
        policy = stepper_for(replace(job, start=start)).policy
        return policy.score(pack(rows_of(job), 99, branches=True)[0])[0].tolist()

    def job_with(logprobs):
        turn = TrainingEpisode([Thread([Sample([5, 6, 7], [8, 9], logprobs, vote=vote)])])
        return job_for(model, None, ALL, [turn], target=tmp_path / "new")

    job = job_with([0, 0])
    job = job_with(before := likelihood(None))
    list(fit(job, tmp_path, lambda: False))

    assert (sum(likelihood(job.target)) - sum(before)) * vote > 0.05


def test_running_out_of_memory_shrinks_the_pack_and_gives_the_same_gradient(torch, model, adapter):
    job = job_for(model, adapter, ALL, group([1, 0] * 4, steps=12), EXAMPLES)
    rows, roomy, cramped = rows_of(job), stepper_for(job), stepper_for(job)
    most = [400]

    def limit(_layer, given):
        if given[0].shape[1] > most[0]:
            raise torch.OutOfMemoryError

    cramped.policy.model.get_input_embeddings().register_forward_pre_hook(limit)
    assert cramped.backward(rows).tokens > roomy.backward(rows).tokens
    torch.testing.assert_close(gradient(cramped.policy.model), gradient(roomy.policy.model))
    cramped.policy.tokens_in_memory = 0
    cramped.backward(rows)
    torch.testing.assert_close(gradient(cramped.policy.model), gradient(roomy.policy.model))
    most[0] = 100
    assert cramped.backward(rows).skipped == 8  # all but the examples


def start(job, folder, prelude=""):
    folder.mkdir(exist_ok=True)
    (folder / JOB).write_bytes(msgspec.msgpack.encode(replace(job, target=str(folder / "new"))))
    code = f"{prelude}\nfrom prime_trainer.__main__ import main; exit(main('fit', {str(folder)!r}))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", code], **pipes)


def test_a_run_that_is_stopped_and_killed_resumes_to_the_same_weights(model, tmp_path):
    from prime_trainer.fit import fit

    examples = [replace(each, repeats=60) for each in EXAMPLES]
    job = job_for(model, None, ALL, group([1, 0, 0, 1]), examples, tmp_path / "whole", batch=2)
    job = replace(job, rehearsals=EXAMPLES)
    job, cut = replace(job, logs=str(tmp_path / "logs")), tmp_path / "cut"
    steps = len(list(fit(job, tmp_path, lambda: False)))
    with start(job, cut) as stopped:
        assert b"notice" in stopped.stdout.readline() and b"step" in stopped.stdout.readline()
        stopped.stdin.close()
        assert len(stopped.stdout.readlines()) <= 2
    assert stopped.returncode == 0 and (cut / STATE).exists()
    with start(job, cut, "import prime_trainer.fit as f; f.SAVE_SECONDS = 0.1") as killed:
        lines = [msgspec.json.decode(killed.stdout.readline()) for _ in range(15)]
        os.kill(killed.pid, signal.SIGKILL)
    rest = list(fit(replace(job, target=str(cut / "new")), cut, lambda: False))

    assert lines[0]["step"] > 1 and 0 < len(rest) < steps - lines[0]["step"]
    whole, resumed = (f / "adapter_model.safetensors" for f in (tmp_path / "whole", cut / "new"))
    assert whole.read_bytes() == resumed.read_bytes()
    assert list((tmp_path / "logs").glob("events.out.tfevents.*"))


@pytest.mark.long
def test_an_episode_of_32k_tokens_trains_in_less_memory_than_its_logits_take(
    tmp_path, unusable_triton
):
    shape = {"vocab_size": 32_768, "max_position_embeddings": 40_000, "num_hidden_layers": 1}
    model = make_model(tmp_path / "model", num_attention_heads=2, **shape)
    turn = TrainingEpisode([Thread([Sample([5] * 384, [6, 7] * 64, [-10] * 128)] * 64)], 1)
    peak = 0
    with start(job_for(model, None, ALL, [turn]), tmp_path / "run") as process:
        while process.poll() is None:
            peak = max(peak, psutil.Process(process.pid).memory_info().rss)
            time.sleep(0.02)
        point = msgspec.json.decode(process.stdout.read())

    assert (process.returncode, point["tokens"]) == (0, 32_768)
    assert peak < 32_768 * 32_768 * 2
