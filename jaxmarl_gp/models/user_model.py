"""A fitted model as users call it: observations and actions in, NumPy float64 out."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarl_gp.action_encoding import encode_action
from jaxmarl_gp.gp.posterior import map_row_batches
from jaxmarl_gp.gp.precision import with_float64
from jaxmarl_gp.model_protocols import Experience, FittedModel, History
from jaxmarl_gp.types import Spec, Transitions


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    """What `run.model(seed)` returns. A single action dimension needs no axis of its own."""

    fitted: FittedModel

    @property
    def spec(self) -> Spec:
        return self.fitted.spec

    @property
    def history_length(self) -> int:
        """The number of past steps that predictions depend on."""
        return int(self.fitted.history_length)

    @with_float64
    def predict(self, obs: ArrayLike, action: ArrayLike) -> tuple[Array, Array]:
        """The next observation's mean and variance (..., state_dim), noise included.

        Args:
            obs: Observations (..., state_dim).
            action: Actions (..., action_dim).
        """
        self._require_history(1)
        rows, batch = self._broadcast(obs, action)
        moments = map_row_batches(Model._predict_from_rest, self, *rows)
        return jax.tree.map(lambda leaf: leaf.reshape(*batch, -1), moments)

    @with_float64
    def predict_transitions(self, data: Transitions) -> tuple[Array, Array]:
        """As `predict` for each row, with the preceding rows of its episode as history."""
        steps = jax.jit(Experience.from_transitions)(self.fitted, data)
        return map_row_batches(Model._predict, self, steps.state, steps.action)

    @with_float64
    def predict_companions(self, obs: ArrayLike) -> tuple[Array, Array]:
        """The mean and variance (..., c) of the companions' actions at observations.

        The columns are their concatenated actions or, if these are discrete, one-hot features,
        whose means are probabilities. The variance includes the policies' own randomness.
        """
        if getattr(getattr(self.fitted, "posteriors", None), "companions", None) is None:
            raise ValueError("companion policies are learned only with observe_actions=True")
        rows, batch = self._broadcast(obs, self.spec.neutral_action)
        moments = map_row_batches(Model._predict_companions, self, *rows)
        return jax.tree.map(lambda leaf: leaf.reshape(*batch, -1), moments)

    @with_float64
    def rollout(
        self, obs: ArrayLike, actions: ArrayLike, covariance: ArrayLike | None = None
    ) -> tuple[Array, Array]:
        """Moment matching chained over a sequence of actions, from a system at rest before.

        Args:
            obs: The first observation (state_dim,).
            actions: (steps, action_dim).
            covariance: That of the first state (state_dim, state_dim), if it is uncertain. A
                cosine-sine pair counts as its angle, at the index of whichever comes first.

        Returns:
            The means (steps, state_dim) and covariances (steps, state_dim, state_dim).
        """
        obs, d = self._validate(obs, "obs"), self.spec.state_dim
        covariance = jnp.zeros((d, d)) if covariance is None else jnp.asarray(covariance, float)
        return self._rollout(obs, covariance, self._validate_sequence(actions, "action"))

    @with_float64
    def simulate(self, initial_obs: ArrayLike, actions: ArrayLike) -> tuple[Array, Array]:
        """A free run, in which action i is applied at observation i.

        Args:
            initial_obs: The first k observations (k, state_dim).
            actions: (n, action_dim), with n ≥ k.

        Returns:
            The mean and variance (n, state_dim) of each observation. The first k are as given.
        """
        initial_obs = self._validate_sequence(initial_obs, "obs")
        actions = self._validate_sequence(actions, "action")
        if len(initial_obs) > len(actions):
            raise ValueError(
                f"initial_obs has {len(initial_obs)} rows, more than the {len(actions)} actions"
            )
        self._require_history(len(initial_obs))
        return self._simulate(initial_obs, actions)

    @with_float64
    def linearize(self, obs: ArrayLike, action: ArrayLike) -> tuple[Array, Array]:
        """The Jacobians (A, B) of the next observation by the observation and the action.

        For a model with history h, the state is (obs, obs 1 step ago, …, obs h steps ago, action 1
        step ago, …, action h steps ago), and the point is at rest at `obs` under `action`.
        """
        if self.spec.discrete:
            raise ValueError("linearize requires continuous actions, got spec.discrete=True")
        (obs, action), _ = self._broadcast(obs, action)
        fitted, length = self.fitted, self.history_length
        rest = History.from_rest(obs[0], action[0], fitted.max_history)

        def step(state: Array, action: Array) -> Array:
            obs, actions = jnp.split(state, [(length + 1) * self.spec.state_dim])
            history = History(
                rest.obs.at[: length + 1].set(obs.reshape(length + 1, -1)),
                rest.action.at[:length].set(actions.reshape(length, len(action))),
            )
            encoded = history._replace(action=encode_action(self.spec, history.action))
            reached = fitted.predict_mean(fitted.encode(encoded), encode_action(self.spec, action))
            return flatten(history.advance(action, fitted.decode(reached)))

        def flatten(history: History) -> Array:
            return jnp.append(history.obs[: length + 1], history.action[:length])

        return jax.jit(jax.jacfwd(step, (0, 1)))(flatten(rest), action[0])

    def _require_history(self, obs_count: int) -> None:
        if (
            not isinstance(self.fitted.history_length, jax.core.Tracer)
            and obs_count <= self.history_length
        ):
            raise ValueError(
                f"this model needs {self.history_length + 1} consecutive observations, got "
                f"{obs_count}: call simulate with a longer initial_obs, or predict_transitions"
            )

    def _validate(self, values: ArrayLike, name: str) -> Array:
        values = jnp.asarray(values, float)
        width = self.spec.state_dim if name == "obs" else self.spec.action_dim
        if values.shape[-1:] != (width,):
            raise ValueError(f"{name} must have shape (..., {width}), got {values.shape}")
        return values

    def _validate_sequence(self, values: ArrayLike, name: str) -> Array:
        values = jnp.asarray(values, float)
        if values.ndim < 2:
            is_scalar = (self.spec.state_dim if name == "obs" else self.spec.action_dim) == 1
            values = values.reshape((-1, 1) if is_scalar else (1, -1))
        return self._validate(values, name)

    def _broadcast(self, obs: ArrayLike, action: ArrayLike) -> tuple[list[Array], tuple[int, ...]]:
        """Rows (n, state_dim) and (n, action_dim), and the batch shape that they came from."""
        obs, action = self._validate(obs, "obs"), jnp.asarray(action, float)
        if self.spec.action_dim == 1 and action.shape[-1:] != (1,) and action.ndim < obs.ndim:
            action = action[..., None]
        action = self._validate(action, "action")
        batch = np.broadcast_shapes(obs.shape[:-1], action.shape[:-1])
        rows = [jnp.broadcast_to(a, (*batch, a.shape[-1])) for a in (obs, action)]
        return [a.reshape(-1, a.shape[-1]) for a in rows], batch

    def _encode_rest(self, obs: Array, action: Array) -> Array:
        return self.fitted.encode(History.from_rest(obs, action, self.fitted.max_history))

    def _predict(self, states: Array, actions: Array) -> tuple[Array, Array]:
        prediction = jax.vmap(self.fitted.predict)(states, actions)
        covariance = jax.vmap(jnp.diag)(prediction.epistemic_variance + prediction.noise_variance)
        mean, covariance = jax.vmap(self.fitted.decode_moments)(prediction.mean, covariance)
        return mean, jax.vmap(jnp.diag)(covariance)

    def _predict_from_rest(self, obs: Array, actions: Array) -> tuple[Array, Array]:
        actions = encode_action(self.spec, actions)
        return self._predict(jax.vmap(self._encode_rest)(obs, actions), actions)

    def _predict_companions(self, obs: Array, actions: Array) -> tuple[Array, Array]:
        states = jax.vmap(self._encode_rest)(obs, encode_action(self.spec, actions))
        mean, variance = jax.vmap(self.fitted.predict_companions)(states)  # type: ignore[attr-defined]
        return mean, variance + self.fitted.posteriors.companions.gps.noise_variance  # type: ignore[attr-defined]

    def _propagate(
        self, propagate: object, mean: Array, covariance: Array, actions: Array
    ) -> tuple:
        def step(belief: tuple[Array, Array], action: Array) -> tuple:
            belief = propagate(self.fitted, *belief, action)  # type: ignore[operator]
            return belief, self.fitted.decode_moments(*belief)

        covariance = jnp.pad(covariance, (0, len(mean) - len(covariance)))
        return lax.scan(step, (mean, covariance), actions)[1]

    @jax.jit
    def _rollout(self, obs: Array, covariance: Array, actions: Array) -> tuple[Array, Array]:
        state = self._encode_rest(
            obs, encode_action(self.spec, jnp.asarray(self.spec.neutral_action))
        )
        actions = encode_action(self.spec, actions)
        return self._propagate(type(self.fitted).propagate, state, covariance, actions)

    @jax.jit
    def _simulate(self, initial_obs: Array, actions: Array) -> tuple[Array, Array]:
        last, actions = len(initial_obs) - 1, encode_action(self.spec, actions)
        rows = np.maximum(last - np.arange(self.fitted.max_history + 1), 0)
        state = self.fitted.encode(History(initial_obs[rows], actions[rows[1:]]))
        mean, covariance = self._propagate(
            FittedModel.propagate, state, jnp.zeros((1, 1)), actions[last:-1]
        )
        variance = jax.vmap(jnp.diag)(covariance)
        return jnp.vstack([initial_obs, mean]), jnp.vstack([0 * initial_obs, variance])
