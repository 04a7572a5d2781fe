"""The splits, the gate and the search, where the truth is known."""

import dataclasses
import itertools
import os
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prime.evaluation.energy import EnergyMeter, processors
from prime_archive.backend import NoProposal, SearchLimits
from prime_archive.gate import judge
from prime_archive.rollouts import RolloutBudget
from prime_archive.search import Search, begin
from prime_archive.splits import split, unquoted
from prime_archive.statistics import chance_of_gain, chance_of_rise
from prime_archive.tasks import Outcome, Task
from prime_archive.variant import ROOT
from support.simulation import TASKS, Simulation

SEARCHES = int(os.environ.get("SEARCHES", 100))


def verdict(wins, losses, ties, price=1, tasks=None):
    scores = [(0, 1)] * wins + [(1, 0)] * losses + [(1, 1)] * ties
    tasks = tasks or [Task(str(n), f"Task {n}", answer="") for n in range(len(scores))]
    old, new = (
        {t.id: Outcome(t.id, score=s[side], cost=cost) for t, s in zip(tasks, scores, strict=True)}
        for side, cost in enumerate((1, price))
    )
    return judge([[task] for task in tasks], old, new)


@pytest.mark.parametrize(
    ("outcomes", "finding"),
    [
        ((5, 0, 0), "better"),
        ((4, 0, 96), "not enough evidence"),
        ((20, 10, 70), "better"),
        ((19, 10, 71), "not enough evidence"),
        ((0, 6, 4), "no better"),
        ((0, 0, 100), "no better"),
        ((0, 0, 100, 0.5), "cheaper"),
        ((0, 0, 100, 0.9), "no better"),
        ((0, 0, 30, 0.5), "not enough evidence"),  # a tie is no bound on the loss
        ((1, 20, 79, 0.1), "no better"),
    ],
)
def test_verdicts(outcomes, finding):
    assert verdict(*outcomes).finding == finding


def test_as_many_tasks_as_it_asks_for_would_settle_it():
    unsure = verdict(6, 3, 11)
    times = -(-unsure.needed // 20)

    assert f"About {unsure.needed} fresh" in str(unsure) and 2 <= times <= 10
    assert verdict(6 * times, 3 * times, 11 * times).passed


def test_copies_and_variations_of_a_task_count_once():
    copies = [Task(str(n), "The same", answer="") for n in range(5)]
    variations = [Task(f"v{n}", f"Other words {n}", answer="", source="0") for n in range(5)]

    assert verdict(10, 0, 0, tasks=copies + variations).tasks == 1


def test_errors_and_crashes_of_the_challenger_count_against_it():
    look = [[task] for task in TASKS[:12]]
    old = {t.id: Outcome(t.id, score=float(n >= 6)) for n, [t] in enumerate(look)}
    new = {t.id: Outcome(t.id, score=1 if n < 6 else None) for n, [t] in enumerate(look)}
    assert judge(look, old, new).gain == 0

    new = {t.id: Outcome(t.id, score=1, crashed=n == 11) for n, [t] in enumerate(look)}
    assert judge(look, old, new).finding == "no better"


@given(st.lists(st.sampled_from([-1, -0.5, -0.25, 0, 0.25, 0.5, 1]), max_size=8))
def test_the_chance_of_a_gain_is_that_of_all_signs(gains):
    signs = list(itertools.product([1, -1], repeat=len(gains)))
    as_large = [
        sum(s * g for s, g in zip(each, gains, strict=True)) >= sum(gains) for each in signs
    ]

    assert chance_of_gain(gains) == pytest.approx(sum(as_large) / len(signs))


def test_the_chance_of_a_rise_is_fishers():
    assert chance_of_rise([True, False, False, False], [True] * 3 + [False]) == 17 / 70


def test_about_half_is_sealed_whatever_the_order_and_the_ids():
    tasks = [Task(str(n), f"Task {n}", answer="") for n in range(1000)]
    renamed = [dataclasses.replace(task, id=f"x{task.id}") for task in reversed(tasks)]
    first, second = (
        {d[0].prompt for d in split(t, lambda _: False)["sealed"]} for t in (tasks, renamed)
    )

    assert first == second and 450 < len(first) < 550


@given(st.integers(0, 999))
def test_days_and_variations_stay_together_and_what_was_seen_is_not_sealed(seed):
    random = Random(seed)
    tasks = [
        Task(str(n), f"{seed} {n}", answer="", day=random.choice([None, "a"])) for n in range(9)
    ]
    tasks += [Task(f"v{t.id}", f"v{t.prompt}", answer="", source=t.id) for t in tasks]
    seen = random.choice(tasks)
    splits = split(random.sample(tasks, len(tasks)), lambda task: task is seen)
    parts = {task.id: part for part, days in splits.items() for day in days for task in day}

    assert len(parts) == len(tasks) and parts[seen.id] != "sealed"
    assert all(parts[task.id] == parts[task.source] for task in tasks if task.source)
    assert len({parts[task.id] for task in tasks if task.day}) <= 1


def test_a_task_that_a_variant_quotes_is_not_sealed_for_it():
    tasks = [Task(str(n), "Name it", {"n": str(n)}, f"name-{n}") for n in range(12)]
    lister = ROOT.child({"system.md": "Name it: name-1, or name-10."}, "", "user")

    kept = unquoted([[task] for task in tasks], tasks, lister)

    assert {t.id for t in tasks} - {day[0].id for day in kept} == {"1", "10"}


async def promotions(searches, toss_ups=0.6, **proposals):
    """How often a search promotes, and how often that variant has the files that matter."""
    promoted = right = 0
    for seed in range(searches):
        backend = Simulation(seed, toss_ups)
        finalist, verdict = await backend.search(backend.proposing(**proposals))
        promoted += bool(verdict and verdict.passed)
        right += bool(verdict and verdict.passed and finalist.files.keys() & {"gain", "price"})
    print(
        f"{proposals}, {toss_ups:.0%} toss-ups: {promoted} of {searches}, {right} with the change"
    )
    return promoted / searches, right / searches


async def test_noise_is_seldom_promoted_and_a_true_gain_mostly_is():
    assert (await promotions(SEARCHES))[0] <= 0.05
    assert (await promotions(SEARCHES, share=0.5, gain="0.15"))[1] >= 0.7


async def test_being_cheaper_does_not_excuse_a_loss_of_quality():
    assert (await promotions(SEARCHES, 0.2, price="0.5", gain="-0.05"))[0] <= 0.05
    assert (await promotions(SEARCHES, 0.05, price="0.5"))[0] >= 0.4


async def test_only_one_finalist_meets_sealed_tasks_and_only_once():
    backend = Simulation(1)
    finalist, verdict = await backend.search(backend.proposing(gain="0.3"))
    sealed = {task.id for task in TASKS if task.split == "test"}

    assert verdict.passed and verdict.tasks == 100 and len(backend.archive) > 4
    assert {variant for variant, task in backend.paid if task in sealed} == {"root", finalist.id}
    assert len(backend.paid) == len(set(backend.paid)) <= 500
    assert len({variant.parent for variant in backend.archive[1:]}) > 1

    _, again = await backend.search(backend.proposing(gain="0.3"))
    assert (again.finding, again.tasks) == ("not enough evidence", 0)


@pytest.mark.parametrize("jobs", [1, 8])
@pytest.mark.parametrize("limits", [SearchLimits(3), SearchLimits(120), SearchLimits(9999, 2)])
async def test_the_budget_holds_with_the_gate_in_it(limits, jobs):
    backend = Simulation(2)
    _, verdict = await backend.search(backend.proposing(gain="0.3"), limits, jobs)

    assert len(backend.paid) == backend.state.rollouts <= limits.rollouts
    assert backend.state.cost <= limits.cost
    assert limits.rollouts == 3 or verdict.tasks == len(backend.state.splits["sealed"]) >= 10


async def test_proposals_that_fail_or_change_nothing_gain_nothing():
    async def fail(round):
        raise NoProposal("No.")

    async def copy(round):
        return backend.derive(round.parent, {}, "", "simulated")

    for operator in fail, copy:
        backend = Simulation(3)
        assert await backend.search(operator) == (None, None)
        assert {variant for variant, _ in backend.paid} == {
            "root"
        } and "t159" not in backend.seen_tasks


def test_rollouts_that_overlap_share_the_energy(tmp_path):
    for zone, name in (("intel-rapl:0", "package-0"), ("intel-rapl:0:0", "core")):
        (tmp_path / zone).mkdir()
        for file, text in (("name", name), ("energy_uj", 90e6), ("max_energy_range_uj", 100e6)):
            (tmp_path / zone / file).write_text(text if file == "name" else f"{text:.0f}\n")
    meter, counter = EnergyMeter(processors(tmp_path)), tmp_path / "intel-rapl:0" / "energy_uj"

    with meter.share() as first:
        counter.write_text("95000000")
        with meter.share() as second:
            counter.write_text("15000000")  # it has wrapped round

    assert (first.joules, second.joules) == (15, 10)
    with EnergyMeter([]).share() as unmeasured:
        assert unmeasured.joules is None


async def test_a_gate_that_is_cut_short_or_hopeless_keeps_the_other_tasks_sealed():
    async def look(limits, sealed, **insist):
        backend = Simulation(4)
        state = begin(ROOT, split(TASKS[: 60 + sealed], lambda _: False), 400, 0)
        search = Search(backend, TASKS, state, rollouts := RolloutBudget(backend, state, limits, 1))
        better = backend.derive(ROOT, {"gain": "0.1"}, "", "user")
        for variant in ROOT, better:
            await rollouts.measure(variant, search.validation)
        return await search.decide(better, **insist), backend.seen_tasks

    verdict, seen_tasks = await look(SearchLimits(80 + 55), 100, insist=True)
    assert verdict.tasks == len(seen_tasks) == 20

    verdict, seen_tasks = await look(SearchLimits(400), 8)
    assert (verdict.tasks, seen_tasks) == (0, set()) and verdict.needed > 8
