"""MBRL-CPT's Algorithm 1 as printed, without what `CPT` adds to learn in fewer trials."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxmarl_gp.action_encoding import (
    decode_action,
    encode_action,
    get_choice_counts,
)
from jaxmarl_gp.buffer import pack, select_rows
from jaxmarl_gp.gp import FitSettings, FitStatus, Posterior, SquaredExponential
from jaxmarl_gp.gp.fitting import fit_posterior
from jaxmarl_gp.gp.precision import is_traced
from jaxmarl_gp.learners.dil import get_default_discount
from jaxmarl_gp.learners.exploration import sample_pink_noise
from jaxmarl_gp.models import Model
from jaxmarl_gp.models.dynamics import unwrap_angle_deltas
from jaxmarl_gp.models.features import FeatureMap, get_feature_count, infer_feature_map
from jaxmarl_gp.models.plain_gp import build_plain_inputs, build_plain_model
from jaxmarl_gp.models.reward_filter import track_reward
from jaxmarl_gp.planning.action_grid import MAX_DISCRETE_ACTIONS, build_action_grid
from jaxmarl_gp.planning.bellman import BackupTable, ValueSupport, apply_bellman_backup
from jaxmarl_gp.planning.sample_selection import select_samples
from jaxmarl_gp.planning.subspace import MAX_ANGLE_LENGTHSCALE, StateSubspace
from jaxmarl_gp.protocols import Info, Learner, Probes, static, validate_ranges
from jaxmarl_gp.types import Spec, Status, StepContext, Transitions

FIT = FitSettings(restarts=0, tolerance=0.05, max_steps=40, search_limit=128)
INITIAL_VALUE_NOISE = 0.01  # ω of line 02


class PaperCPTState(NamedTuple):
    """The sample set S_l of up to m states, the estimates at it, and the GPs."""

    obs: Array  # (m, d); unused rows repeat the initial state
    valid: Array  # (m,) bool, true for the first rows
    probe_counts: Array  # (m,) how often each state's k actions have been probed
    rewards: Array  # (agents − 1, m, k) the filter state of eq. 12
    values: Array  # (m,)
    lengthscales: Array  # (d,) of GR_v
    feature_map: FeatureMap
    dynamics: Posterior  # GR_f, stacked over the state's dimensions
    policy: Posterior  # GR_π, stacked over the action's features

    @property
    def subspace(self) -> StateSubspace:
        """GR_v's metric, over all dimensions of the state and without bounds."""
        periodic, d = self.feature_map.periodic, len(self.lengthscales)
        scales = jnp.minimum(self.lengthscales, jnp.where(periodic, MAX_ANGLE_LENGTHSCALE, jnp.inf))
        high = jnp.full(d, jnp.inf)
        return StateSubspace(jnp.arange(d), periodic, -high, high, scales, jnp.zeros(d))

    def evaluate_values(self, states: Array) -> Array:
        """GR_v (n,) at states (n, d)."""
        points = self.feature_map.to_state(self.obs)
        gp = ValueSupport.from_points(self.subspace, points, self.valid).fit(self.values[None])
        return gp.compute_expectation(self.subspace.evaluate_kernel(states, points).T)[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class PaperCPT(Learner):
    """One iteration of Algorithm 1 per trial: an episode, a probe of every pair, and one backup.

    Attributes:
        added: K, the number of visited states that join the sample set in a trial.
        rate: μ of eq. 12. At a pair's t-th probe it is at least 1 / t.
        agents: N of eq. 12.
        discount: γ. None is the default of `DIL`.
        alpha: α of eq. 13: how strongly sample states concentrate where the value is high.
        boldness: The standard deviation of the first trial's random actions, in half ranges.
        jitter: The standard deviation of the noise on later trials' actions, in half ranges.
        samples: The size at which the sample set stops growing.
        actions: The size of the action set of a continuous action.
        support: The inducing inputs of GR_f. It is exact up to so many rows.
    """

    algorithm_version: ClassVar[int] = 2
    keeps_history: ClassVar[bool] = False
    runs_episode: ClassVar[bool] = True

    added: int = 16
    rate: float = 0.5
    agents: int = static(3)
    discount: float | None = 0.96
    alpha: float = 10.0
    boldness: float = 2.0
    jitter: float = 0.1
    samples: int = static(256)
    actions: int = static(9)
    support: int = static(128)

    def specialize(self, spec: Spec) -> Self:
        if not spec.supports_set_state:
            raise ValueError(
                "PaperCPT requires spec.supports_set_state=True, got False. Use CPT for "
                "environments that cannot be set to any state"
            )
        if spec.discrete and (count := math.prod(get_choice_counts(spec))) > MAX_DISCRETE_ACTIONS:
            raise ValueError(
                f"PaperCPT supports {MAX_DISCRETE_ACTIONS} discrete actions, got {count}"
            )
        validate_ranges(self, agents=(2, 1e3), actions=(3, MAX_DISCRETE_ACTIONS))
        validate_ranges(self, samples=(16, 8192), support=(16, 8192))
        if not is_traced(self):
            ranges = dict.fromkeys(("alpha", "boldness", "jitter"), (0, 1e6))
            discount = 0, 1 if spec.terminates else 0.999999
            validate_ranges(self, **ranges, added=(1, math.inf), rate=(0, 1), discount=discount)
        return self

    def estimate_memory(self, spec: Spec, row_count: int) -> int:
        models = 3 * (spec.state_dim + 8) * self.support**2
        data = 30 * (get_feature_count(spec) + spec.action_dim) * self._count_rows(spec)
        return 8 * (6 * self.samples * self._count_rows(spec) + models + data)

    def init(self, spec: Spec, key: Array) -> PaperCPTState:
        m, d, f = self.samples, spec.state_dim, get_feature_count(spec)
        k, a = build_action_grid(spec, self.actions).features.shape
        obs, valid = jnp.zeros((m, d)), jnp.zeros(m, bool)
        return PaperCPTState(
            obs=obs,
            valid=valid,
            probe_counts=jnp.zeros(m, int),
            rewards=jnp.zeros((self.agents - 1, m, k)),
            values=jnp.zeros(m),
            lengthscales=jnp.ones(d),
            feature_map=infer_feature_map(spec, obs, valid),
            dynamics=_init_gps(d, self._count_rows(spec), f + a + 1, self.support),
            policy=_init_gps(a, m, f + 1, FIT.exact_limit),
        )

    def select_probes(
        self, spec: Spec, state: PaperCPTState, episode: Transitions | None, key: Array
    ) -> tuple[PaperCPTState, Probes]:
        """Lines 01 and 05, and the team rewards that line 08 needs: one for every pair."""
        assert episode is not None
        start = jnp.tile(episode.obs[0], (self.samples, 1))
        std = episode.next_obs.std(0, where=episode.valid[:, None])
        initial = state._replace(
            obs=start.at[1].set(jnp.array(spec.goal)) if spec.goal else start,
            valid=self._get_initial_mask(spec),
            lengthscales=jnp.where(std > 0, std, 1.0),
        )
        state = self._add_samples(spec, optax.tree.where(state.valid[0], state, initial), episode)
        actions = decode_action(spec, jnp.asarray(build_action_grid(spec, self.actions).features))
        obs, valid = (rows.repeat(len(actions), axis=0) for rows in (state.obs, state.valid))
        return state, Probes(obs, jnp.tile(actions, (self.samples, 1)), valid)

    def update(
        self, spec: Spec, state: PaperCPTState, data: Transitions, key: Array
    ) -> tuple[PaperCPTState, Info]:
        """Lines 05 to 16. The last valid rows of `data` answer the probes."""
        data, valid = pack(data, self._count_rows(spec)), state.valid
        feature_map = infer_feature_map(spec, data.obs, data.valid)
        state, grid = state._replace(feature_map=feature_map), build_action_grid(spec, self.actions)
        states, actions = feature_map.to_state(data.obs), encode_action(spec, data.action)
        x = build_plain_inputs(feature_map, states, actions)
        deltas = feature_map.wrap(feature_map.to_state(data.next_obs) - states)
        deltas, usable = unwrap_angle_deltas(deltas, x, data.valid, feature_map.periodic)
        settings = dataclasses.replace(FIT, exact_limit=self.support)
        dynamics = lax.map(lambda y: fit_posterior(x, y, usable, settings), deltas.T)

        is_probe = valid.repeat(len(grid.features))
        rows = is_probe * (data.valid.sum() - is_probe.sum() + jnp.arange(len(is_probe)))
        probes, probe_counts = select_rows(data, rows), state.probe_counts + valid
        rate = jnp.maximum(self.rate, 1 / jnp.maximum(probe_counts, 1))[:, None]
        rewards = track_reward(state.rewards, probes.reward.reshape(self.samples, -1), rate)

        # V_{l−1} is known at the states of the previous set. Lines 02 and 03 give V_0.
        initial = rewards[-1].max(1) + INITIAL_VALUE_NOISE * jax.random.normal(key, valid.shape)
        old = jnp.where(state.probe_counts.any(), state.values, initial)
        points, known = feature_map.to_state(state.obs), state.probe_counts > 0
        support = ValueSupport.from_points(
            state.subspace, points, known | self._get_initial_mask(spec)
        )
        delta, variance = lax.map(lambda gp: gp.mean_and_variance(x[rows]), dynamics)
        variance = variance.T + dynamics.noise_variance
        kernels = state.subspace.evaluate_kernel(states[rows] + delta.T, points, variance).T
        discount = get_default_discount(spec) if self.discount is None else self.discount
        table = BackupTable(kernels, rewards[-1].reshape(1, -1), discount * ~probes.terminated)
        (q,), (values,) = apply_bellman_backup(table, support, grid, old[None])

        inputs = build_plain_inputs(feature_map, points, points[:, :0])
        policy = lax.map(lambda y: fit_posterior(inputs, y, valid, FIT), grid.maximize(q)[0].T)
        lengthscales = fit_posterior(points, values, valid, FIT).kernel.lengthscales
        status = jnp.where(jnp.isfinite(values).all(), Status.OK, Status.PLAN_FAILED)
        failed = (jnp.append(dynamics.status, policy.status) == FitStatus.FAILED).any()
        estimates = probe_counts, rewards, values, lengthscales, feature_map
        state = PaperCPTState(
            state.obs, valid, *estimates, dynamics.drop_root(), policy.drop_root()
        )
        return state, {
            "status": jnp.where(failed, Status.FIT_FAILED, status),
            "samples": valid.sum(),
        }

    def act(
        self,
        spec: Spec,
        state: PaperCPTState,
        carry: Any,
        context: StepContext,
        key: Array,
        *,
        explore: Any,
    ) -> tuple[Array, Any]:
        point = state.feature_map.to_state(context.obs)[None]
        inputs = build_plain_inputs(state.feature_map, point, point[:, :0])
        best = jnp.clip(jax.vmap(lambda gp: gp.mean(inputs)[0])(state.policy), -1.0, 1.0)
        noise = sample_pink_noise(key, context.step, spec.trial_steps, len(best))
        noisy = best + jnp.where(state.probe_counts[0] > 0, self.jitter, self.boldness) * noise
        features = jnp.where(explore, noisy, best)
        return decode_action(spec, features if spec.discrete else jnp.clip(features, -1, 1)), carry

    def get_model(self, spec: Spec, state: PaperCPTState, agent: int | None = None) -> Model:
        if agent is not None:
            spec.get_action_slice(agent)
        return build_plain_model(spec, state.feature_map, state.dynamics)

    def _count_rows(self, spec: Spec) -> int:
        """The maximum number of transitions in a trial."""
        return spec.trial_steps + self.samples * len(build_action_grid(spec, self.actions).features)

    def _get_initial_mask(self, spec: Spec) -> Array:
        """The rows (m,) of S_0: the initial state, and the goal if the task defines one."""
        return jnp.arange(self.samples) <= bool(spec.goal)

    def _add_samples(self, spec: Spec, state: PaperCPTState, episode: Transitions) -> PaperCPTState:
        """The set with K more of the episode's states, selected by eq. 13."""
        m, allowed = self.samples, jnp.append(state.valid, episode.valid)
        obs = jnp.where(allowed[:, None], jnp.vstack([state.obs, episode.next_obs]), 0.0)
        state = state._replace(feature_map=infer_feature_map(spec, obs, allowed))
        points = state.feature_map.to_state(obs)
        values = state.evaluate_values(points).at[:m].set(jnp.inf)
        selected, is_valid = select_samples(state.subspace, points, values, allowed, m, self.alpha)
        rank = jnp.cumsum(is_new := is_valid & (selected >= m))
        slots = jnp.where(is_new & (rank <= self.added), state.valid.sum() + rank - 1, m)
        return state._replace(
            obs=state.obs.at[slots].set(obs[selected], mode="drop"),
            valid=state.valid.at[slots].set(True, mode="drop"),
        )


def _init_gps(count: int, row_count: int, input_dim: int, exact_limit: int) -> Posterior:
    """Stacked GPs that predict 0, with the shapes of `fit_posterior(...).drop_root()`."""
    n, zeros, ones = min(row_count, exact_limit), jnp.zeros(count), jnp.ones(count)
    return Posterior(
        kernel=SquaredExponential(jnp.ones((count, input_dim)), ones),
        prior_mean=zeros,
        noise_variance=ones,
        jitter=zeros,
        inputs=jnp.zeros((count, n, input_dim)),
        mask=jnp.zeros((count, n), bool),
        weights=jnp.zeros((count, n)),
        root=jnp.zeros((count, n, n)),
        log_likelihood=zeros,
        status=jnp.zeros(count, int),
        exact=row_count <= exact_limit,
    ).drop_root()
