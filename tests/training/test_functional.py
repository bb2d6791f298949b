import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import jaxmarl_gp as mg
from tests.tiny import HostLine, IncrementalLearner, LeastSquaresLearner, Line

pytestmark = pytest.mark.filterwarnings("error")  # JAX warns where it truncates to float32


@pytest.mark.parametrize("x64_enabled", [False, True])
def test_jit_of_vmap_gives_the_run_that_train_gives(x64_enabled):
    learner, env = IncrementalLearner(), Line(fault=0.55)
    expected = mg.train(learner, env, trials=3, seeds=8)
    make_key = jax.random.key if x64_enabled else jax.random.PRNGKey
    with jax.enable_x64(x64_enabled):
        train = jax.jit(jax.vmap(mg.make_train(learner, env, trials=3)))
        state, metrics = train(jax.vmap(make_key)(jnp.arange(8)))
    assert set(metrics) == set(expected.results) and metrics["eval_return"].shape == (8, 3)
    run = mg.Run.from_state(learner, env, state, metrics)
    assert_frame_equal(run.results, expected.results, check_dtype=False, rtol=1e-6)
    assert_frame_equal(run.failures, expected.failures)
    assert 0 < len(run.failures) < 8
    for seed in run.seeds:
        assert run.policy(seed)([0.5]) == pytest.approx(expected.policy(seed)([0.5]), rel=1e-12)
        assert run.model(seed).predict(0, 1)[0] == pytest.approx(expected.ready(seed).push)


def test_rates_and_physical_parameters_may_be_traced():
    def train(gain, push):
        env = Line(push=push)
        learner = LeastSquaresLearner(gain=gain, ridge=0.0, reward=env.reward)
        return mg.make_train(learner, env, trials=2)(jax.random.key(0))[1]

    metrics = jax.vmap(jax.jit(train))(jnp.array([1, 0.5]), jnp.array([1.5, 3]))
    np.testing.assert_allclose(metrics["push"], [[1.5, 1.5], [3, 3]], rtol=1e-6)
    assert metrics["solved"].tolist() == [[1, 1], [0, 0]]


def test_run_trial_maps_over_numpy_arrays_without_jit():
    def get_push(ridge, seed):
        state, _ = mg.run_trial(LeastSquaresLearner(ridge=ridge), Line(), seed, 1)
        return mg.run_trial(LeastSquaresLearner(ridge=ridge), Line(), seed, 2, state)[1]["push"]

    expected = mg.train(LeastSquaresLearner(ridge=0.5), Line(), trials=2, seeds=2).results.push[3]
    assert jax.vmap(get_push)(np.array([0, 0.5]), np.arange(2)).tolist() == pytest.approx(
        [2, expected]
    )


def test_it_lowers_for_cuda_in_float64_with_one_loop_over_trials():
    def lower(trials):
        train = jax.jit(jax.vmap(mg.make_train(IncrementalLearner(), Line(), trials=trials)))
        keys = jax.ShapeDtypeStruct((16, 2), "uint32")
        return train.trace(keys).lower(lowering_platforms=("cuda",)).as_text()

    short, long = lower(2), lower(10)
    assert "16x64x1xf64" in short and short.count("\n") == long.count("\n")


def test_invalid_arguments_raise_value_error():
    with pytest.raises(ValueError, match=r"use mg\.train"):
        mg.make_train(LeastSquaresLearner(), HostLine())
    with pytest.raises(ValueError, match=r"use jax\.vmap"):
        mg.make_train(LeastSquaresLearner(), Line())(np.zeros((3, 2), np.uint32))
