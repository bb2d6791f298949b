import functools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import threadpoolctl
from jax.test_util import check_grads

import jaxmarl_gp as mg
from jaxmarl_gp.gp.linalg import compute_inverse_cholesky
from jaxmarl_gp.gp.sparse import select_cholesky_pivots
from jaxmarl_gp.gp.threads import limit_blas_threads

CONCURRENT_BATCHES = """
import os
from concurrent.futures import ThreadPoolExecutor

if hasattr(os, "sched_setaffinity"):  # two calls can occupy all threads of a pool of two
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

import jax
import numpy as np

from jaxmarl_gp import gp

jax.config.update("jax_enable_x64", True)
batched = jax.vmap(jax.value_and_grad(gp.log_marginal_likelihood), (None, 0, 0))
hyper = gp.Hyperparameters(np.ones(3), 1.0, 0.1)
both = jax.jit(lambda x: [batched(hyper, batch, batch[..., 0])[0] for batch in x])
x = np.random.default_rng(0).normal(size=(2, 32, 128, 3))
both(x)
with ThreadPoolExecutor(3) as pool:
    assert np.isfinite(list(pool.map(both, [x] * 6))).all()
"""


def make_covariance(n):
    factor = np.random.default_rng(n).normal(size=(n, 2 * n))
    return factor @ factor.T


def get_factorization_ranks(function, *arguments, platform):
    """The rank of the first operand of each LAPACK or cuSOLVER call in the lowered program."""
    program = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
    shapes = re.findall(r"custom_call @(?:lapack|cusolver)_.* : \(tensor<(\w+)>", program)
    return {shape.count("x") for shape in shapes}


@pytest.mark.parametrize("n", [33, 200])
def test_inverse_cholesky_matches_numpy(x64, n):
    matrix = make_covariance(n)
    root = np.asarray(jax.jit(compute_inverse_cholesky)(matrix))
    np.testing.assert_allclose(root @ root.T, np.linalg.inv(matrix), atol=1e-12)
    assert not np.tril(root, -1).any()


def test_inverse_cholesky_derivatives_match_finite_differences(x64):
    invert = jax.jit(lambda matrix: compute_inverse_cholesky(matrix + matrix.T))
    check_grads(invert, (make_covariance(3),), order=2)


def test_concurrent_batches_do_not_deadlock():
    subprocess.run([sys.executable, "-c", CONCURRENT_BATCHES], check=True, timeout=180)


def test_nested_vmap_of_fit_batches_factorizations_only_on_cuda(x64):
    fit = jax.vmap(jax.vmap(functools.partial(mg.gp.fit, exact_limit=8)))
    x, y = jnp.ones((2, 3, 16, 1)), jnp.ones((2, 3, 16))
    assert get_factorization_ranks(fit, x, y, platform="cpu") == {2}
    assert min(get_factorization_ranks(fit, x, y, platform="cuda")) > 2


def test_overlapping_blas_limits_restore_the_thread_count():
    def get_thread_counts():
        libraries = threadpoolctl.threadpool_info()
        return [library["num_threads"] for library in libraries if library["user_api"] == "blas"]

    first, second = limit_blas_threads(), limit_blas_threads()
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = get_thread_counts()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert set(get_thread_counts()) <= {1}
        second.__exit__(None, None, None)
        assert get_thread_counts() == before


@pytest.mark.usefixtures("x64")
def test_pivots_of_several_panels_equal_those_of_lapack():
    factor = np.random.default_rng(0).normal(size=(320, 400))
    matrix = factor @ factor.T
    indices, variances = select_cholesky_pivots(
        lambda index: jnp.asarray(matrix)[index], jnp.diag(matrix), 300
    )
    lower, pivots, *_ = scipy.linalg.lapack.dpstrf(matrix, lower=True)
    np.testing.assert_array_equal(indices, pivots[:300] - 1)
    np.testing.assert_allclose(variances, np.diag(lower)[:300] ** 2)
