"""From outcomes and votes to advantages."""

from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prime_trainer.advantages import advantages
from prime_trainer.episodes import Sample, Thread, TrainingEpisode

votes = st.lists(st.sampled_from([1, 0, -1, None]), min_size=1, max_size=30)
outcomes = st.integers(0, 20).map(lambda n: n / 20)


def episode(outcome, votes=(None,), group="task"):
    return TrainingEpisode(
        [Thread([Sample([1], [2], [0], vote=vote) for vote in votes])], outcome, group
    )


def test_outcomes_are_standardised_within_their_group():
    found = advantages([episode(1), episode(0), episode(0.4, group="b"), episode(0.6, group="b")])

    assert [each for [each] in found] == pytest.approx([1, -1, -1, 1])


@given(st.lists(st.tuples(outcomes, votes), min_size=2, max_size=8))
def test_votes_never_reorder_outcomes(rollouts):
    found = zip(rollouts, advantages([episode(*each) for each in rollouts]), strict=True)
    spans = [(outcome, min(values), max(values)) for (outcome, _), values in found]

    assert all(high < low for worse, _, high in spans for better, low, _ in spans if worse < better)


@pytest.mark.parametrize(("group", "farmed"), [("task", 0), (None, 0), (None, None)])
def test_farming_ls_scores_below_solving_the_task(group, farmed):
    farmer, solver = advantages([episode(farmed, [1] * 50, group), episode(1, [-1, -1, 1], group)])

    assert max(farmer) < min(solver) and sum(farmer) < sum(solver) and fmean(solver) > 0


@given(outcomes, st.lists(votes, min_size=1, max_size=5))
def test_a_flat_group_has_no_reward_term(outcome, all_votes):
    assert not any(map(any, advantages([episode(outcome, each) for each in all_votes])))


def test_a_live_turn_uses_its_vote_as_it_is():
    assert advantages([episode(None, [vote], None) for vote in (1, -1)]) == [[1], [-1]]


def test_unscored_is_not_zero():
    assert advantages([episode(1), episode(1), episode(None)]) == [[0], [0], [0]]
    assert advantages([episode(1), episode(0), episode(None, [1])]) == [[1], [-1], [0]]
