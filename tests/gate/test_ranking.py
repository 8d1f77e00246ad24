"""Putting models in order, from outcomes whose answer is known."""

import pytest

from pytest_vlprobust.gate.baseline_file import ACCURACY, RADIUS, UNATTACKED, Entry
from pytest_vlprobust.gate.ranking import rank


def entry(measure=ACCURACY, **by_metric):
    """Each metric has a word for each image."""
    outcomes = {name: dict(enumerate(words)) for name, words in by_metric.items()}
    return Entry("", "", "", measure, {"eps": "16/255"}, outcomes)


def holding(count):
    return ["robust"] * count + ["broken"] * (10 - count)


def places(*entries):
    return [(each.position, each.rank, each.robustness, each.p_value, each.is_worse) for each in rank(entries).places]


def test_the_best_comes_first_and_the_others_are_paired_with_it():
    entries = [entry(TR=holding(count)) for count in (2, 10, 4)]
    # Six images of ten would be beyond a bar of 5%, but any of six ordered pairs might have been tested.
    assert rank(entries).bar == pytest.approx(0.05 / 6)
    assert places(*entries) == [(1, 1, 1.0, None, False), (2, 2, 0.4, 2**-6, False), (0, 3, 0.2, 2**-8, True)]


def test_a_model_is_as_good_as_its_worse_metric():
    uneven, even = entry(TR=holding(10), IR=holding(3)), entry(TR=holding(5), IR=holding(5))
    assert places(uneven, even) == [(1, 1, 0.5, None, False), (0, 2, 0.3, 0.25, False)]


def test_equal_figures_share_a_rank():
    assert [place.rank for place in rank([entry(TR=holding(count)) for count in (1, 5, 5)]).places] == [1, 1, 3]


def test_large_radii_on_a_few_queries_do_not_make_up_for_wrong_answers():
    few, steady = entry(RADIUS, TR=["8"] * 3 + ["wrong"] * 7), entry(RADIUS, TR=["4"] * 10)
    assert places(few, steady)[0] == (1, 1, pytest.approx(4 / 255), None, False)


def test_images_that_were_not_attacked_are_no_measure_of_robustness():
    assert places(entry(accuracy=holding(8), **{UNATTACKED: ["wrong"] * 9 + ["robust"]}))[0][2] == 0.8
