"""The gate and the search, where the truth is known."""

import dataclasses
import itertools
from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prime_archive.backend import GuardTasks, NoProposal, SearchLimits, TasksUntried
from prime_archive.guard import find_harm
from prime_archive.pairs import Pair
from prime_archive.sign_flips import SignFlipTest
from prime_archive.statistics import chance_of_gain, chance_of_rise
from prime_archive.tasks import Outcome, Task
from prime_archive.variant import ROOT
from support.simulation import OUTSIDE, Simulation


class Fixed(Simulation):
    """Each task is sealed, and always gives the same two outcomes."""

    def __init__(self, scores, price=1, is_greedy=True, **fields):
        super().__init__(0, is_greedy=is_greedy)
        self.tasks = [
            Task(str(n), f"Task {n}", answer="", split="test") for n in range(len(scores))
        ]
        self.scores, self.price, self.fields = scores, price, fields

    async def run(self, variant, day, attempt, pay):
        [task], side = day, variant != ROOT
        self.paid.append(task.id)
        score = self.scores[int(task.id)][side] if task.id.isdigit() else 1
        outcome = {"cost": self.price if side else 1, "steps": 2} | (self.fields if side else {})
        return [Outcome(task.id, score=score, **outcome)]

    async def decide(self, rollouts=1000):
        return await self.begin(SearchLimits(rollouts)).decide(self.derive(ROOT, {"text": "new"}))


def fixed(wins, losses, ties, *arguments, **fields):
    return Fixed([(0, 1)] * wins + [(1, 0)] * losses + [(1, 1)] * ties, *arguments, **fields)


@pytest.mark.parametrize(
    ("backend", "finding"),
    [
        (fixed(6, 0, 0), "better"),
        (fixed(5, 0, 0), "not enough evidence"),
        (fixed(5, 0, 15, 1, False), "not enough evidence"),  # Repeats do not stand in for tasks.
        (fixed(25, 8, 17), "better"),
        (fixed(19, 11, 20), "not enough evidence"),
        (Fixed([(0.2, 0.3)] * 8), "better"),
        (fixed(0, 6, 4), "no better"),
        (fixed(0, 0, 100), "no better"),
        (fixed(0, 0, 100, 0.5), "cheaper"),
        (fixed(0, 0, 100, steps=1), "cheaper"),
        (fixed(0, 0, 100, 1.5, steps=1), "no better"),
        (fixed(0, 0, 30, 0.5), "not enough evidence"),  # A tie is no bound on the loss.
        (fixed(1, 20, 79, 0.1), "no better"),
        (fixed(12, 0, 0, crashed=True), "no better"),
    ],
)
async def test_verdicts(backend, finding):
    assert (await backend.decide()).finding == finding


async def test_a_clear_result_stops_early_either_way():
    for backend in fixed(200, 0, 0), fixed(0, 200, 0):
        assert (await backend.decide()).tasks <= 20


async def test_more_jobs_than_the_budget_has_pairs_still_give_a_verdict():
    backend = fixed(84, 0, 0)
    search = backend.begin(SearchLimits(100), jobs=64)

    assert (await search.decide(backend.derive(ROOT, {"text": "new"}))).passed


async def test_as_many_tasks_as_it_asks_for_would_settle_it():
    unsure = await fixed(8, 3, 9).decide()
    times = -(-unsure.needed // 20)

    assert f"About {unsure.needed} sealed" in str(unsure) and 2 <= times <= 10
    assert (len(unsure.won), len(unsure.lost), unsure.is_promising) == (8, 3, True)
    assert (await fixed(8 * times, 3 * times, 9 * times).decide()).passed


async def test_copies_and_variations_of_a_task_count_once():
    backend = fixed(20, 0, 0)
    backend.tasks[6:13] = [dataclasses.replace(t, prompt="Task 0") for t in backend.tasks[6:13]]
    backend.tasks[13:] = [dataclasses.replace(t, source="1") for t in backend.tasks[13:]]

    assert (await backend.decide()).tasks == 6


async def test_an_error_of_the_challenger_counts_against_it():
    assert (await Fixed([(1, None)] + [(1, 1)] * 9).decide()).lost == ["0"]


def test_looking_often_passes_by_chance_no_more_than_the_share_that_was_spent():
    random = Random(0)
    passes = 0
    for _ in range(200):
        test = SignFlipTest()
        gains = {str(n): random.uniform(-1, 1) for n in range(12)}
        looks = (dict(list(gains.items())[: 2 * n]) for n in range(1, 7))
        passes += any(test.look(each, 0.05 * n) for n, each in enumerate(looks, 1))

    assert 45 <= passes <= 75


@given(st.lists(st.sampled_from([-1, -0.5, -0.25, 0, 0.25, 0.5, 1]), max_size=8))
def test_the_chance_of_a_gain_is_that_of_all_signs(gains):
    signs = list(itertools.product([1, -1], repeat=len(gains)))
    as_large = [
        sum(s * g for s, g in zip(each, gains, strict=True)) >= sum(gains) for each in signs
    ]

    assert chance_of_gain(gains) == pytest.approx(sum(as_large) / len(signs))


def test_the_chance_of_a_rise_is_fishers():
    assert chance_of_rise([True, False, False, False], [True] * 3 + [False]) == 17 / 70


async def promotions(searches, tasks=50, **proposals):
    backends = (Simulation(seed, tasks) for seed in range(searches))
    verdicts = [(await each.search(each.proposing(**proposals)))[1] for each in backends]
    return sum(bool(each and each.passed) for each in verdicts)


async def test_noise_is_seldom_promoted_and_a_true_gain_mostly_is():
    assert await promotions(10) == 0
    assert await promotions(10, share=0.5, gain="0.15") >= 8


async def test_being_cheaper_does_not_excuse_a_loss_of_quality():
    assert await promotions(10, 200, price="0.5", gain="-0.1") == 0


async def test_evidence_builds_up_over_nights_and_the_tasks_stay_sealed():
    backend = Simulation(2)
    nights = []
    while not (nights and nights[-1][1].passed):
        nights.append(await backend.search(backend.proposing(gain="0.15"), SearchLimits(150)))
    sealed = set(backend.state.splits["sealed"])
    runs = Counter(
        task for variant, task, _ in backend.paid if variant == "root" and task in sealed
    )

    assert len(nights) > 1 and len({finalist.id for finalist, _ in nights}) == 1
    assert len(backend.paid) == len(set(backend.paid)) and not sealed & backend.seen_tasks
    assert max(runs.values()) >= 2 * min(runs.values())  # Ties are repeated less.


async def test_each_new_challenger_has_a_higher_bar():
    backend = Simulation(1)
    for _ in range(4):
        await backend.search(backend.proposing())
    levels = [each.level for each in backend.comparisons()]

    assert levels[:2] == [0.05 / 2, 0.05 / 6]
    assert len({each.challenger for each in backend.comparisons()}) == len(levels)


@pytest.mark.parametrize(("family", "name"), [("f1", "this suite"), ("o3", "other work")])
async def test_a_variant_that_wins_and_harms_something_is_refused(family, name):
    backend = Simulation(3, 100)
    backend.ease |= {t.id: 2 if t.family == "f1" else -3 for t in backend.tasks}
    backend.ease |= {task.id: 9 for [task] in OUTSIDE}
    verdict = await backend.begin().decide(backend.derive(ROOT, {"gain": "0.6", "breaks": family}))

    assert verdict.gain > 0.3 and verdict.finding == "harmful" and not verdict.is_promising
    assert str(verdict).endswith(f"points on the family {family} of {name}.")


async def test_a_winner_is_reported_with_its_score_on_the_tasks_outside_the_suite():
    class GainsOne(Fixed):
        async def run(self, variant, day, attempt, pay):
            if day not in OUTSIDE:
                return await super().run(variant, day, attempt, pay)
            return [Outcome(day[0].id, score=float(day == OUTSIDE[0] and variant != ROOT))]

    verdict = await GainsOne([(0, 1)] * 8).decide()

    assert verdict.passed and str(verdict).endswith("On the guard's 10 tasks: +10.0 points.")


@pytest.mark.parametrize(("lost", "harm"), [(6, None), (7, "It loses 3.5 points on all.")])
async def test_over_three_points_lost_on_200_tasks_are_harm_however_they_are_spread(lost, harm):
    days = [[Task(str(n), "", family=str(n % 20))] for n in range(200)]

    async def run(batch):
        """It also loses 20 other tasks and wins 20, so that no loss is clear."""
        numbers = [int(task.id) for [task] in batch]
        scores = [(n, n < lost + 20, n >= 180) for n in numbers]
        return [Pair(Outcome(str(n), score=a), Outcome(str(n), score=b), "") for n, a, b in scores]

    assert await find_harm(GuardTasks("all", days, days), [], run) == harm


async def test_repeats_of_one_lost_task_are_no_harm_to_its_family():
    backend = fixed(24, 1, 0, 1, False)
    backend.tasks = [dataclasses.replace(t, family=str(t.id == "24")) for t in backend.tasks]

    assert (await backend.decide()).passed


async def test_an_outage_in_the_guard_gives_no_verdict():
    class Failing(Fixed):
        async def run(self, variant, day, attempt, pay):
            is_outside = day in OUTSIDE
            return (
                [Outcome(day[0].id)]
                if is_outside
                else await super().run(variant, day, attempt, pay)
            )

    with pytest.raises(TasksUntried):
        await Failing([(0, 1)] * 8).decide()


async def test_pairs_of_tasks_that_have_since_changed_are_no_evidence():
    backend = fixed(10, 0, 0)
    assert (await backend.decide(26)).is_open
    backend.tasks = [dataclasses.replace(t, prompt=f"New {t.id}") for t in backend.tasks]
    backend.scores = [(0, 0)] * 10

    assert (await backend.decide()).gain == 0
    assert not any(each.is_open for each in backend.comparisons())


async def test_a_run_that_is_cut_short_after_the_gate_keeps_its_verdict():
    backend = fixed(6, 0, 0)
    search, finalist = backend.begin(), backend.derive(ROOT, {"text": "new"})

    assert (await search.decide(finalist)).passed and (await search.decide(finalist)).passed


@pytest.mark.parametrize("jobs", [1, 8])
@pytest.mark.parametrize("limits", [SearchLimits(3), SearchLimits(120), SearchLimits(9999, 2)])
async def test_the_budget_holds_with_the_gate_in_it(limits, jobs):
    backend = Simulation(2)
    _, verdict = await backend.search(backend.proposing(gain="0.3"), limits, jobs)

    assert len(backend.paid) <= backend.state.rollouts <= limits.rollouts
    assert backend.state.cost <= limits.cost
    assert limits.rollouts == 3 or verdict.tasks >= 20


def test_it_says_beforehand_what_the_budget_can_prove():
    assert "about 14 points" in Simulation(0).begin().power()
    assert "about 25 points" in Simulation(0).begin(SearchLimits(400)).power()
    assert "too few" in Simulation(0, 8).begin().power()


async def test_a_resumed_round_is_told_of_the_same_proposals():
    records = []

    async def propose(round):
        records.append(round.record)
        backend.derive(round.parent, {"text": "new"})
        raise TasksUntried

    backend = Simulation(0)
    search = backend.begin()
    for _ in range(2):
        with pytest.raises(TasksUntried):
            await search.explore({"simulated": propose})

    assert records == [[], []]


async def test_proposals_that_fail_or_change_nothing_gain_nothing():
    async def fail(round):
        raise NoProposal("No.")

    async def copy(round):
        return backend.derive(round.parent, {})

    for operator in fail, copy:
        backend = Simulation(3)
        assert await backend.search(operator) == (None, None)
        assert {variant for variant, _, _ in backend.paid} == {"root"}
