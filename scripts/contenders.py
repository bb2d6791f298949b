"""Each GP library at its best, behind one interface for `benchmark.py`.

A job takes log hyperparameters (b, d + 2) as lengthscales, signal variance and noise variance,
inputs (b, n, d) and targets (b, n). A library yields compiled implementations; the fastest counts.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
import tinygp
from jax import Array, lax
from joblib import Parallel, delayed

import jaxmarl_gp as mg
from jaxmarl_gp.gp.fitting import condition, fit_posterior
from jaxmarl_gp.io.host_resources import count_cores
from jaxmarl_gp.training.resources import get_accelerators

Implementations = Iterator[Callable[[], Any]]
FIT_TOLERANCE = 0.01  # nats: a fit stops when a step gains less than this, as in gp.fit
QUERY_COUNT = 1024


def make_queries(x: Any) -> np.ndarray:
    return np.random.default_rng(1).normal(size=(QUERY_COUNT, x.shape[-1]))


def bind_compiled(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    return functools.partial(jax.jit(function).lower(*arguments).compile(), *arguments)


def compile_batched(
    job: Callable[..., Any], *arrays: np.ndarray, vmap: bool = True
) -> Implementations:
    """One GP's job over a batch: by `vmap`, and by `lax.map` on all devices."""
    on_device = jax.device_put(arrays)
    if len(arrays[0]) == 1:
        yield bind_compiled(job, *(a[0] for a in on_device))
        return
    if vmap:
        yield bind_compiled(jax.vmap(job), *on_device)
    if not get_accelerators():
        devices = jax.devices()[: np.gcd(len(arrays[0]), jax.device_count())]
        mesh, by_gp = jax.sharding.Mesh(np.array(devices), "gps"), jax.P("gps")
        each = functools.partial(lax.map, lambda one: job(*one))
        sharded = jax.shard_map(each, mesh=mesh, in_specs=by_gp, out_specs=by_gp, check_vma=False)
        yield bind_compiled(sharded, jax.device_put(arrays, jax.NamedSharding(mesh, by_gp)))


class JaxLibrary:
    def compute_log_likelihood(self, theta: Array, x: Array, y: Array) -> Array:
        raise NotImplementedError

    def compute_posterior(self, theta: Array, x: Array, y: Array) -> tuple[Array, Array]:
        raise NotImplementedError

    def maximize_likelihood(self, theta: Array, x: Array, y: Array) -> Array:
        """By optax's L-BFGS."""
        optimizer = optax.lbfgs()

        def compute_loss(theta: Array) -> Array:
            return -self.compute_log_likelihood(theta, x, y)

        def step(carry: tuple) -> tuple:
            theta, state, _ = carry
            value, grad = optax.value_and_grad_from_state(compute_loss)(theta, state=state)
            change, state = optimizer.update(
                grad, state, theta, value=value, grad=grad, value_fn=compute_loss
            )
            return theta + change, state, value - optax.tree.get(state, "value")

        start = theta, optimizer.init(theta), jnp.array(jnp.inf)
        final = lax.while_loop(lambda carry: carry[2] > FIT_TOLERANCE, step, start)
        return -optax.tree.get(final[1], "value")

    def likelihood(self, *arrays: np.ndarray) -> Implementations:
        return compile_batched(jax.value_and_grad(self.compute_log_likelihood), *arrays)

    def fit(self, *arrays: np.ndarray) -> Implementations:
        # On a CPU, a vmap repeats the slowest fit's steps, and tinygp's deadlocks in LAPACK.
        return compile_batched(self.maximize_likelihood, *arrays, vmap=bool(get_accelerators()))

    def predict(self, *arrays: np.ndarray) -> Implementations:
        return compile_batched(self.compute_posterior, *arrays)


def unpack_theta(theta: Array) -> mg.gp.Hyperparameters:
    values = jnp.exp(theta)
    return mg.gp.Hyperparameters(values[:-2], values[-2], values[-1])


class JaxmarlGP(JaxLibrary):
    def compute_log_likelihood(self, theta: Array, x: Array, y: Array) -> Array:
        return mg.gp.log_marginal_likelihood(unpack_theta(theta), x, y)

    def compute_posterior(self, theta: Array, x: Array, y: Array) -> tuple[Array, Array]:
        scales, signal, noise = unpack_theta(theta)
        kernel = mg.gp.SquaredExponential(scales, signal)
        gp = condition(kernel, jnp.zeros(()), noise, x, y, jnp.ones(len(y), bool))
        return gp.predict(make_queries(x))

    def maximize_likelihood(self, theta: Array, x: Array, y: Array) -> Array:
        """It starts from theta too, since the data is standardized."""
        settings = mg.gp.FitSettings(priors=False, restarts=0, tolerance=FIT_TOLERANCE)
        return fit_posterior(x, y, jnp.ones(len(y), bool), settings).log_likelihood


class TinyGP(JaxLibrary):
    def build_process(self, theta: Array, x: Array) -> tinygp.GaussianProcess:
        scales, signal, noise = unpack_theta(theta)
        return tinygp.GaussianProcess(signal * tinygp.kernels.ExpSquared(), x / scales, diag=noise)

    def compute_log_likelihood(self, theta: Array, x: Array, y: Array) -> Array:
        return self.build_process(theta, x).log_probability(y)

    def compute_posterior(self, theta: Array, x: Array, y: Array) -> tuple[Array, Array]:
        return self.build_process(theta, x).predict(
            y, make_queries(x) / unpack_theta(theta)[0], return_var=True
        )


class GPJax(JaxLibrary):
    def __init__(self) -> None:
        import gpjax

        self.gpx = gpjax

    def build_model(self, theta: Array, x: Array, y: Array) -> tuple[Any, Any]:
        gpx, (scales, signal, noise) = self.gpx, unpack_theta(theta)
        kernel = gpx.kernels.RBF(lengthscale=scales, variance=signal)
        prior = gpx.gps.Prior(mean_function=gpx.mean_functions.Zero(), kernel=kernel, jitter=0.0)
        likelihood = gpx.likelihoods.Gaussian(obs_stddev=noise**0.5)
        return prior * likelihood, gpx.Dataset(x, y[:, None])

    def compute_log_likelihood(self, theta: Array, x: Array, y: Array) -> Array:
        return self.gpx.objectives.conjugate_mll(*self.build_model(theta, x, y))

    def compute_posterior(self, theta: Array, x: Array, y: Array) -> tuple[Array, Array]:
        model, data = self.build_model(theta, x, y)
        distribution = model.predict(jnp.asarray(make_queries(x)), data, covariance="diagonal")
        return distribution.mean, distribution.variance


class GPyTorch:
    """In batch mode, by exact Cholesky factors."""

    def __init__(self) -> None:
        import gpytorch
        import torch

        self.gpytorch, self.torch = gpytorch, torch
        self.device = "cuda" if get_accelerators() else "cpu"

    def build_model(self, theta: np.ndarray, x: np.ndarray, y: np.ndarray) -> tuple[Any, list[Any]]:
        """The model, and its parameters, which are made the logarithms of `theta`."""
        gpytorch, torch, batch = self.gpytorch, self.torch, self.torch.Size([len(x)])
        log = gpytorch.constraints.Positive(torch.exp, torch.log)
        shape = gpytorch.kernels.RBFKernel(
            ard_num_dims=x.shape[-1], batch_shape=batch, lengthscale_constraint=log
        )
        noise = gpytorch.likelihoods.GaussianLikelihood(batch_shape=batch, noise_constraint=log)

        class Exact(gpytorch.models.ExactGP):  # type: ignore[name-defined]
            def forward(self, x: Any) -> Any:
                return gpytorch.distributions.MultivariateNormal(0 * x[..., 0], self.kernel(x))

        model = Exact(torch.tensor(x), torch.tensor(y), noise)
        model.kernel = gpytorch.kernels.ScaleKernel(
            shape, batch_shape=batch, outputscale_constraint=log
        )
        model = model.to(self.device, torch.float64)
        raw = [shape.raw_lengthscale, model.kernel.raw_outputscale, noise.raw_noise]
        self.assign(raw, theta)
        return model, raw

    def assign(self, raw: list[Any], theta: np.ndarray) -> None:
        for parameter, values in zip(raw, np.split(theta, [-2, -1], axis=1), strict=True):
            parameter.data = self.torch.tensor(values, device=self.device).reshape(parameter.shape)

    def evaluate(self, model: Any, raw: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        with self.gpytorch.settings.fast_computations(False, False, False):
            values = model.likelihood(model(*model.train_inputs)).log_prob(model.train_targets)
        gradients = [
            s.reshape(len(values), -1) for s in self.torch.autograd.grad(values.sum(), raw)
        ]
        return values.detach().cpu().numpy(), self.torch.hstack(gradients).cpu().numpy()

    def likelihood(self, *arrays: np.ndarray) -> Implementations:
        yield functools.partial(self.evaluate, *self.build_model(*arrays))

    def fit(self, theta: np.ndarray, x: np.ndarray, y: np.ndarray) -> Implementations:
        model, raw = self.build_model(theta, x, y)

        def evaluate(flat: np.ndarray) -> tuple[float, np.ndarray]:
            self.assign(raw, flat.reshape(theta.shape))
            values, gradients = self.evaluate(model, raw)
            return values.mean(), gradients.ravel() / len(x)

        yield lambda: maximize_with_scipy(evaluate, theta.ravel())

    def predict(self, theta: np.ndarray, x: np.ndarray, y: np.ndarray) -> Implementations:
        model = self.build_model(theta, x, y)[0]
        new = self.torch.tensor(make_queries(x), device=self.device)

        def predict() -> tuple[np.ndarray, np.ndarray]:
            with (
                self.torch.no_grad(),
                self.gpytorch.settings.fast_computations(False, False, False),
            ):
                distribution = model.train().eval()(new)
                return distribution.mean.cpu().numpy(), distribution.variance.cpu().numpy()

        yield predict


class ScikitLearn:
    """A batch is distributed over threads."""

    def fit_regressor(self, theta: np.ndarray, x: np.ndarray, y: np.ndarray) -> Any:
        from sklearn.gaussian_process import GaussianProcessRegressor, kernels

        kernel = kernels.RBF(np.ones(x.shape[1])) * kernels.ConstantKernel() + kernels.WhiteKernel()
        return GaussianProcessRegressor(kernel.clone_with_theta(theta), optimizer=None).fit(x, y)

    def map_threads(self, job: Callable[..., Any], *columns: Any) -> Implementations:
        pool = Parallel(min(count_cores(), len(columns[0])), prefer="threads")
        rows = list(zip(*columns, strict=True))
        yield lambda: jax.tree.map(
            lambda *a: np.stack(a), *pool(delayed(job)(*row) for row in rows)
        )

    def likelihood(self, *arrays: np.ndarray) -> Implementations:
        models = list(map(self.fit_regressor, *arrays))
        return self.map_threads(
            lambda gp, at: gp.log_marginal_likelihood(at, True), models, arrays[0]
        )

    def fit(self, *arrays: np.ndarray) -> Implementations:
        def fit(gp: Any, start: np.ndarray) -> float:
            return maximize_with_scipy(lambda theta: gp.log_marginal_likelihood(theta, True), start)

        return self.map_threads(fit, list(map(self.fit_regressor, *arrays)), arrays[0])

    def predict(self, *arrays: np.ndarray) -> Implementations:
        def predict(theta: np.ndarray, x: np.ndarray, y: np.ndarray) -> tuple:
            mean, std = self.fit_regressor(theta, x, y).predict(make_queries(x), return_std=True)
            return mean, std**2 - np.exp(theta[-1])

        return self.map_threads(predict, *arrays)


def maximize_with_scipy(evaluate: Callable[[np.ndarray], tuple], start: np.ndarray) -> float:
    """The maximum that SciPy's L-BFGS finds."""
    last = np.inf

    def stop_early(intermediate_result: Any) -> None:
        nonlocal last
        if last - intermediate_result.fun < FIT_TOLERANCE:
            raise StopIteration
        last = intermediate_result.fun

    def compute_loss(theta: np.ndarray) -> tuple:
        return tuple(-part for part in evaluate(theta))

    return -scipy.optimize.minimize(
        compute_loss, start, jac=True, method="L-BFGS-B", callback=stop_early
    ).fun


CONTENDERS: dict[str, Callable[[], Any]] = {
    "jaxmarl_gp": JaxmarlGP,
    "tinygp": TinyGP,
    "gpjax": GPJax,
    "gpytorch": GPyTorch,
    "scikit-learn": ScikitLearn,
}
