import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxmarl_gp.app.statistics import (
    bootstrap,
    compare_results,
    compute_interquartile_mean,
    compute_probability_of_improvement,
    compute_wilson_interval,
    summarize_by_trial,
)


def test_wilson_interval_matches_published_value():
    """Newcombe (1998), first example."""
    assert f"{compute_wilson_interval(np.arange(263) < 81):.4f}" == "0.3080 (0.2553 to 0.3662)"


def test_bootstrap_matches_t_interval():
    values = np.random.default_rng(0).normal(5, 2, 400)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    np.testing.assert_allclose(bootstrap(values)[1:], expected, atol=0.02)


def test_paired_bootstrap_cancels_common_variation():
    def compute_difference(a, b, axis):
        return a.mean(axis) - b.mean(axis)

    shared = np.random.default_rng(0).normal(0, 10, 30)
    np.testing.assert_allclose(
        bootstrap(shared + 1, shared, statistic=compute_difference, paired=True), 1
    )
    assert bootstrap(shared + 1, shared, statistic=compute_difference).low < 0


def test_interquartile_mean_ignores_tails():
    assert compute_interquartile_mean(np.array([-1e9, 1, 3, 1e9])) == 2


def test_failed_seed_gets_worst_score_and_is_excluded_from_steps():
    results = pd.DataFrame(
        {
            "trial": [1, 1, 2, 2],
            "env_steps": [25, 25, 50, 25],
            "eval_return": [-9, -7, -1, np.nan],
            "status": ["ok", "ok", "ok", "fit_failed"],
        }
    )
    assert summarize_by_trial(results)[["env_steps", "estimate"]].to_numpy().tolist() == [
        [25, -8],
        [50, -5],
    ]


@pytest.mark.parametrize("seed", range(5))
def test_probability_of_improvement_is_fraction_of_pairs_won(seed):
    rng = np.random.default_rng(seed)
    first, second = rng.integers(5, size=7), rng.integers(5, size=11)
    tables = [pd.DataFrame({"trial": 3, "eval_return": r, "status": "ok"}) for r in (first, second)]
    tables[0].loc[0, "status"], first[0] = "fit_failed", -1
    tables[1] = pd.concat([tables[1], tables[1].assign(trial=4, eval_return=99)], ignore_index=True)
    probability, trial = compare_results(*tables)
    expected = np.mean([(a > b) + (a == b) / 2 for a in first for b in second])
    assert trial == 3 and probability.estimate == pytest.approx(expected)
    assert probability.low < expected < probability.high


@pytest.mark.parametrize("seed_count", [2, 3, 5, 10])
def test_identical_learners_are_rarely_called_different(seed_count):
    rng = np.random.default_rng(seed_count)
    shape = 400, 2, seed_count
    bimodal = rng.normal(size=shape) - 20 * (rng.random(shape) < 0.3)
    pairs = np.concatenate([rng.normal(size=shape), bimodal, rng.integers(3, size=shape)])
    intervals = np.array([compute_probability_of_improvement(*pair) for pair in pairs])
    assert np.mean((intervals[:, 1] > 0.5) | (intervals[:, 2] < 0.5)) <= 0.055


@pytest.mark.parametrize(("n", "m"), [(2, 2), (3, 3), (4, 4), (2, 10), (5, 5), (10, 10)])
def test_significance_matches_exact_mann_whitney_test(n, m):
    for shift in np.arange(-1, m) + 0.5:
        first, second = np.linspace(0, 0.1, n) + shift, np.arange(m)
        exact = stats.mannwhitneyu(first, second, alternative="greater", method="exact")
        assert (compute_probability_of_improvement(first, second).low > 0.5) == (
            exact.pvalue < 0.025
        )


@pytest.mark.parametrize("seed_count", [2, 3, 5, 10])
def test_interquartile_mean_interval_holds_its_level(seed_count):
    samples = np.random.default_rng(seed_count).normal(size=(400, seed_count))
    _, low, high = np.transpose(
        [bootstrap(s, statistic=compute_interquartile_mean) for s in samples]
    )
    assert 0.93 <= np.mean((low < 0) & (high > 0)) <= 0.99


def test_bootstrap_accepts_infinite_values():
    assert bootstrap([1, 2, np.inf], statistic=np.median) == (2, 1, np.inf)
