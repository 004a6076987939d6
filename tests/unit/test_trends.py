"""Finding steps, drift and outliers in simulated series. benchmarks/history_power.py uses many more."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainmark.analysis.history.trend import find_trend

NIGHTS = np.arange(100)


def noisy(level, seed=0, noise=0.01):
    return 1000 * np.asarray(level) * (1 + noise * np.random.default_rng(seed).standard_normal(len(level)))


def test_a_step_of_three_noises_is_placed_within_a_night_and_its_interval_holds():
    placed = covered = bounded = 0
    for seed in range(400):
        night = 10 + seed % 81
        steps = find_trend(noisy(1 - 0.03 * (night <= NIGHTS), seed)).steps
        placed += any(abs(step.index - night) <= 1 for step in steps)
        covered += any(step.interval[0] <= 0.97 <= step.interval[1] for step in steps)
        bounded += any(step.earliest <= night <= step.latest for step in steps)
    assert placed >= 0.95 * 400 and covered >= 0.9 * 400 and bounded >= 0.95 * 400


@pytest.mark.parametrize(("count", "noise"), [(100, 0.01), (100, 0.05), (20, 0.01), (6, 0.01), (3, 0.01)])
def test_a_flat_series_seldom_changes(count, noise):
    trends = [find_trend(noisy(np.ones(count), seed, noise)) for seed in range(150)]
    assert sum(bool(trend.steps or trend.drift) for trend in trends) <= 0.05 * 150


@pytest.mark.parametrize("count", [2, 3, 5, 30, 100])
def test_a_large_drop_on_the_last_night_is_a_change(count):
    [step] = find_trend(noisy([1.0] * (count - 1) + [0.75], noise=0.003)).steps
    assert step.index == step.earliest == step.latest == count - 1
    assert step.interval[0] < 0.75 < step.interval[1]


def test_the_detectable_drop_is_detected():
    series = noisy(np.ones(40))
    trend = find_trend(series)
    for factor, expected in ((1.05, 1), (0.9, 0)):
        last = trend.levels[-1] * (1 - factor * trend.detectable)
        assert len(find_trend([*series, last]).steps) == expected


def test_a_drift_is_not_cut_into_stairs():
    trend = find_trend(noisy(1 - 0.08 * NIGHTS / 99))
    assert not trend.steps and (trend.drift.first, trend.drift.last) == (0, 99)
    assert trend.drift.interval[0] < 0.92 < trend.drift.interval[1]


def test_a_late_drift_and_a_step_are_told_apart():
    trend = find_trend(noisy((1 - 0.1 * (NIGHTS >= 20)) * np.interp(NIGHTS, [60, 99], [1, 0.9])))
    assert [step.index for step in trend.steps] == [20]
    assert trend.steps[0].ratio == pytest.approx(0.9, abs=0.01)
    assert trend.drift.last == 99 and trend.drift.ratio == pytest.approx(0.9, abs=0.015)


def test_single_bad_nights_are_outliers_and_hide_no_step():
    level = 1 - 0.05 * (NIGHTS >= 50)
    level[[20, 70, 98]] *= 0.6
    trend = find_trend(noisy(level))
    assert (trend.outliers, [step.index for step in trend.steps]) == ([20, 70, 98], [50])
    assert trend.noise == pytest.approx(0.01, rel=0.25)


def test_a_step_whose_first_night_was_worse_begins_with_that_night():
    trend = find_trend(noisy([1] * 20 + [0.5] + [0.9] * 5))
    assert ([step.index for step in trend.steps], trend.outliers) == ([20], [])


def test_equal_figures_have_no_change_and_a_tiny_step_is_none():
    assert not find_trend([5.0] * 50).steps and not find_trend([5.0] * 500 + [4.98] * 500).steps


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.floats(1e-3, 1e7) | st.sampled_from([100.0, 101.0, 90.0]), min_size=1, max_size=30))
def test_any_series_has_a_consistent_trend(series):
    trend = find_trend(series)
    assert len(trend.levels) == len(series) and np.isfinite(trend.levels).all()
    assert all(a.index < b.index for a, b in itertools.pairwise(trend.steps))
    for step in trend.steps:
        assert 0 < step.earliest <= step.index <= step.latest < len(series)
        assert step.interval[0] <= step.ratio <= step.interval[1]
