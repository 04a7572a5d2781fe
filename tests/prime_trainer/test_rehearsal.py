"""Rehearsal's loss and its projection each hold a tiny model near its start."""

import pytest
from msgspec.structs import replace

from support.tiny_model import EXAMPLES, make_model
from support.trainer_checks import ALL, job_for, stepper_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


def rehearsed_rows(model, example):
    from transformers import AutoTokenizer

    from prime_trainer.rows import rehearsal_rows

    return rehearsal_rows(example, AutoTokenizer.from_pretrained(model))


def drift(model, folder, rehearsals):
    """Train on one example, and return the divergence from the base model on the other."""
    from prime_trainer.fit import fit

    folder.mkdir()
    job = job_for(model, None, ALL, [], [replace(EXAMPLES[1], repeats=40)], folder, batch=1)
    list(fit(replace(job, rehearsals=rehearsals), folder, lambda: False))
    stepper = stepper_for(replace(job, start=str(folder)))
    for name, weight in stepper.policy.model.named_parameters():
        weight.data *= "lora_B.teacher" not in name
    rows = rehearsed_rows(model, EXAMPLES[0])
    for row in rows:
        row.weight = 1
    return stepper.backward(rows).loss


@pytest.mark.parametrize(
    ("setting", "off"), [("rows._REHEARSAL_WEIGHT", 0), ("projection._HALVED_AT", 1e9)]
)
def test_either_half_of_rehearsal_holds_the_model_and_both_hold_it_more(
    model, tmp_path, monkeypatch, setting, off
):
    free = drift(model, tmp_path / "free", [])
    both = drift(model, tmp_path / "both", EXAMPLES[:1])
    monkeypatch.setattr(f"prime_trainer.{setting}", off)
    one = drift(model, tmp_path / "one", EXAMPLES[:1])

    assert 0 < both < 0.8 * one
    assert one < 0.8 * free


def test_the_directions_from_several_packs_give_the_ridge_projection_of_all_inputs(
    model, monkeypatch
):
    import torch

    from prime_trainer.projection import main_directions

    policy = stepper_for(job_for(model, None, ALL, [])).policy
    rows = [row for each in EXAMPLES for row in rehearsed_rows(model, each)]
    monkeypatch.setattr("prime_trainer.projection._PACK_TOKENS", 1)
    name, (layer, _) = [*policy.lora_inputs.items()][-1]
    seen = []
    layer.register_forward_pre_hook(lambda _, given: seen.append(given[0][0].float()))

    directions = main_directions(policy, rows, lambda: False)[name]

    inputs = torch.nn.functional.normalize(torch.cat(seen), dim=-1)
    count, width = inputs.shape
    covariance = inputs.T @ inputs / count
    expected = covariance @ torch.inverse(covariance + 2 / width * torch.eye(width))
    assert len(seen) > 1
    assert torch.allclose(directions.T @ directions, expected, atol=1e-3)


def test_a_stop_while_the_directions_are_found_leaves_nothing(model, tmp_path):
    from prime_trainer.fit import fit

    job = job_for(model, None, ALL, [], EXAMPLES, tmp_path / "new")

    assert not list(fit(replace(job, rehearsals=EXAMPLES), tmp_path, lambda: True))
    assert not list(tmp_path.iterdir())
