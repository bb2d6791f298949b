"""Fitted value iteration on the model (Algorithm 1): sample states, GR_v and GR_π."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmarl_gp.model_protocols import Experience, FittedModel, Prediction
from jaxmarl_gp.objective import Objective
from jaxmarl_gp.planning.action_grid import ActionGrid, generate_low_discrepancy_points
from jaxmarl_gp.planning.bellman import BackupTable, ValueGP, ValueSupport, iterate_values
from jaxmarl_gp.planning.sample_selection import select_samples
from jaxmarl_gp.planning.subspace import StateSubspace
from jaxmarl_gp.planning.task_statistics import TaskStatistics, sample_rows
from jaxmarl_gp.types import wrap_angle

GREEDY, EXPLORING = 0, 1  # the two reward functions for which values are kept
MAX_VALUE_DIMS = 4  # the most dimensions that sample states can cover
MAX_DENSE_DIMS = 2  # up to so many, they also resolve continuous actions
IMAGINED_STEPS, MAX_EVALUATION_STEPS = 8, 200
MIN_ON_POLICY_UTILITY = 0.7  # in eq. 13, of the values' range: the path to the goal needs samples


class ValueFunction(NamedTuple):
    """GR_v and GR_π over m sample states, greedy and exploring."""

    subspace: StateSubspace
    samples: Array  # (m, r)
    gp: ValueGP
    action_weights: Array  # (2, a, m)
    noise_variance: Array  # (r,) of one step of the model
    outward_weights: Array  # (r,) unless zero, act by this metric's distance from the start instead

    def evaluate(self, points: Array, variance: Array | float = 0.0) -> Array:
        """GR_v's expected value (2, p) at Gaussian points (p, r)."""
        kernels = self.subspace.evaluate_kernel(points, self.samples, variance)
        return self.gp.compute_expectation(kernels.T)

    def evaluate_policy(self, points: Array, mode: Array | int = GREEDY) -> Array:
        """GR_π at points (p, r), as action features (p, a)."""
        kernels = self.subspace.evaluate_kernel(points, self.samples)
        return jnp.clip(kernels @ self.action_weights[mode].T, -1.0, 1.0)


class Outcomes(NamedTuple):
    """Of holding an action, for p state-action pairs."""

    mean: Array  # (p, r) of the successor
    reward: Array  # (p,) discounted over the held steps
    discount: Array  # (p,) γ over those steps, times the probability of continuing


@dataclasses.dataclass(frozen=True)
class Backups:
    """The model, the objective and the action set, from which values are computed."""

    model: FittedModel
    objective: Objective
    statistics: TaskStatistics
    actions: ActionGrid

    def predict_outcomes(
        self, subspace: StateSubspace, states: Array, actions: Array, std: Array | None = None
    ) -> Outcomes:
        """Hold actions (p, a) from states (p, z) for `action_repeat` steps.

        Given the standard deviation (r,) of a step, rewards are averaged over it (eq. 2), since
        the companions' actions show only in the next state.
        """
        model, discount = self.model.select_outputs(subspace.dims), self._discount
        offsets = jnp.zeros((1, states.shape[1]))
        if std is not None:
            points = jnp.stack([std, -std])
            offsets = subspace.embed(points) - subspace.embed(0 * points)

        def step(_: int, carry: tuple[Array, Array, Array], action: Array) -> tuple:
            state, total, weight = carry
            next_state = model.predict_mean(state, action)

            def evaluate(offset: Array) -> Array:
                reward = self.objective.compute_reward(model, state, action, next_state + offset)
                probability, terminal_reward = model.predict_termination(next_state + offset)
                return jnp.array([reward + probability * terminal_reward, probability])

            reward, probability = jax.vmap(evaluate)(offsets).mean(0)
            return next_state, total + weight * reward, weight * discount * (1 - probability)

        def hold(state: Array, action: Array) -> Outcomes:
            start, repeat = (state, jnp.zeros(()), jnp.ones(())), self.statistics.action_repeat
            state, total, weight = lax.fori_loop(0, repeat, lambda i, c: step(i, c, action), start)
            return Outcomes(subspace.project(state), total, weight)

        return jax.vmap(hold)(states, actions)

    def select_action(self, values: ValueFunction, state: Array, mode: Array | int) -> Array:
        """One backup at a planning state (z,): the action features (a,) with the highest GR_q."""
        subspace, features = values.subspace, self.actions.features
        states = jnp.tile(subspace.embed(subspace.project(state)), (len(features), 1))
        outcomes = self.predict_outcomes(subspace, states, features)
        variance = self.statistics.action_repeat * values.noise_variance
        future = outcomes.discount * values.evaluate(outcomes.mean, variance)[mode]
        # In an oscillator the distance from the start is the energy, so this policy pumps it up.
        start = subspace.project(self.statistics.starts[0])
        offsets = jnp.where(
            subspace.periodic, wrap_angle(outcomes.mean - start), outcomes.mean - start
        )
        is_searching = self.statistics.is_uninformed & (mode == EXPLORING)
        weights = jnp.where(is_searching, 1.0, values.outward_weights)
        squares = (offsets / (subspace.high - subspace.low)) ** 2
        distance = jnp.sum(weights * jnp.isfinite(subspace.lengthscales) * squares, 1)
        q = jnp.where(weights.any(), distance, outcomes.reward + future)
        return self.actions.maximize(q)[0]

    def select_policy(self, new: ValueFunction, old: ValueFunction) -> ValueFunction:
        """`new`, unless the model expects more of the old policy, by over one step's reward range.

        Where a termination is the goal, moving outward competes too, since that found it: in all
        dimensions together, and in each one alone.
        """
        statistics, r = self.statistics, len(new.subspace.dims)
        outward = [new._replace(outward_weights=w) for w in np.vstack([np.ones(r), np.eye(r)])]
        candidates = jax.tree.map(lambda *leaves: jnp.stack(leaves), new, old, *outward)

        def evaluate(index: Array, returns: Array) -> Array:
            values = jax.tree.map(lambda leaf: leaf[index], candidates)
            return returns.at[index].set(self._estimate_return(values))

        seeks_termination = statistics.has_terminated & ~statistics.must_survive
        count = jnp.where(statistics.is_uninformed, 0, 2 + len(outward) * seeks_termination)
        returns = lax.fori_loop(0, count, evaluate, jnp.full(2 + len(outward), -jnp.inf))
        margins = jnp.hstack([0.0, jnp.where(old.samples.any(), 1.0, jnp.inf), np.ones(r + 1)])
        best = jnp.argmax(jnp.nan_to_num(returns, nan=-jnp.inf) - margins * statistics.reward_span)
        return jax.tree.map(lambda leaf: leaf[best], candidates)

    def compute_values(
        self,
        subspace: StateSubspace,
        data: Experience,
        count: int,
        alpha: Array | float,
        rounds: int,
        max_sweeps: int,
        imagine: bool,
    ) -> tuple[ValueFunction, Array]:
        """Select `count` sample states by eq. 13 and back up their values, for some rounds.

        The candidates are visited states and, if `imagine`, an even cover of the box and the
        states to which the last round's GR_π leads.

        Returns:
            The value function, and the number of sweeps.
        """
        model, repeat = self.model.select_outputs(subspace.dims), self.statistics.action_repeat
        sample, features, r = sample_rows(data), self.actions.features, len(subspace.dims)
        visited = subspace.project(sample.next_state)
        origins = visited[jnp.arange(count // (2 * IMAGINED_STEPS)) % sample.valid.sum()]
        unit_cover = generate_low_discrepancy_points(2 * count, r)
        cover = subspace.low + (subspace.high - subspace.low) * unit_cover

        def select_support(values: ValueFunction) -> tuple[ValueSupport, Array]:
            def advance(points: Array, _: None) -> tuple[Array, Array]:
                states, actions = subspace.embed(points), values.evaluate_policy(points, EXPLORING)
                change = subspace.project(jax.vmap(model.predict_mean)(states, actions) - states)
                return (points + repeat * change,) * 2

            imagined = lax.scan(advance, origins, length=IMAGINED_STEPS)[1].reshape(-1, r)
            others = jnp.vstack([imagined, cover])
            inside = (others >= subspace.low) & (others <= subspace.high)
            inside = (inside | subspace.periodic | jnp.isinf(subspace.lengthscales)).all(1)
            candidates = jnp.vstack([visited, jnp.where(inside[:, None], others, 0.0)])
            estimates = values.evaluate(candidates)
            low, high = values.gp.min_value[GREEDY], values.gp.max_value[GREEDY]
            on_policy = jnp.arange(len(candidates)) < len(candidates) - len(cover)
            floor = low + MIN_ON_POLICY_UTILITY * on_policy * (high - low)
            allowed = jnp.append(sample.valid, inside & imagine)
            utility = jnp.maximum(estimates[GREEDY], floor)
            rows, mask = select_samples(subspace, candidates, utility, allowed, count, alpha)
            return ValueSupport.from_points(subspace, candidates[rows], mask), estimates[:, rows]

        def run_round(_: int, carry: tuple[ValueFunction, Array]) -> tuple[ValueFunction, Array]:
            support, estimates = select_support(carry[0])
            states, k = subspace.embed(support.points), len(features)
            neutral = jnp.tile(features.mean(0), (count, 1))
            # Variances cost O(m²) each and vary little with the action, so pairs share them.
            prediction = jax.vmap(model.predict)(states, neutral)
            noise = subspace.project(prediction.noise_variance).mean(0)
            variance = repeat * (subspace.project(prediction.epistemic_variance) + noise)
            pairs = states.repeat(k, 0), jnp.tile(features, (count, 1))
            outcomes = self.predict_outcomes(subspace, *pairs, jnp.sqrt(noise))
            bonus = self._compute_bonus(subspace, data, states, neutral, prediction)
            table = BackupTable(
                subspace.evaluate_kernel(outcomes.mean, support.points, variance.repeat(k, 0)).T,
                outcomes.reward + repeat * bonus.repeat(k, 1),
                outcomes.discount,
            )
            actions, values, sweeps = iterate_values(
                table, support, self.actions, estimates, max_sweeps, self.statistics.has_terminated
            )
            policy = actions.swapaxes(1, 2) @ support.inverse
            result = ValueFunction(
                subspace, support.points, support.fit(values), policy, noise, jnp.zeros(r)
            )
            return result, carry[1] + sweeps

        start = make_empty_values(subspace, count, features.shape[1]), jnp.array(0)
        return lax.fori_loop(0, rounds, run_round, start)

    def _estimate_return(self, values: ValueFunction) -> Array:
        """The mean return () that the model predicts for the backup policy of `values`."""

        def step(carry: tuple[Array, Array], _: None) -> tuple:
            state, weight = carry
            action = self.select_action(values, state, GREEDY)
            next_state = self.model.predict_mean(state, action)
            probability, terminal_reward = self.model.predict_termination(next_state)
            reward = self.objective.compute_reward(self.model, state, action, next_state)
            return (next_state, weight * (1 - probability)), weight * (
                reward + probability * terminal_reward
            )

        def simulate(start: Array) -> Array:
            return lax.scan(
                step,
                (start, jnp.ones(())),
                length=min(self.model.spec.trial_steps, MAX_EVALUATION_STEPS),
            )[1].sum()

        return jax.vmap(simulate)(self.statistics.starts).mean()

    @property
    def _discount(self) -> Array:
        return self.objective.get_discount(self.model.spec)

    def _compute_bonus(
        self,
        subspace: StateSubspace,
        data: Experience,
        states: Array,
        actions: Array,
        prediction: Prediction,
    ) -> Array:
        """The uncertainty terms (2, m) of the greedy and the exploring reward at states (m, z)."""
        objective, statistics = self.objective, self.statistics
        reward_std = jax.vmap(self.model.predict_reward_std)(states, actions, states)
        curiosity = objective.curiosity

        def compute_novelty() -> Array:
            visited = subspace.project(data.next_state)[:: -(-len(data.valid) // 2048)]
            return 1 - subspace.evaluate_kernel(subspace.project(states), visited).max(1)

        novelty = lax.cond(curiosity > 0, compute_novelty, lambda: jnp.zeros(len(states)))
        penalty = jnp.zeros(len(states))
        if objective.caution is not None:
            steps = self.model, states, actions, prediction.mean
            reward = jax.vmap(objective.compute_reward, (None, 0, 0, 0))(*steps)
            variance = prediction.epistemic_variance
            penalty = statistics.compute_caution_penalty(objective.caution, variance, reward)
        bonus = objective.optimism * reward_std + curiosity * statistics.reward_span * novelty
        return jnp.stack([-penalty, bonus])


def make_empty_values(subspace: StateSubspace, count: int, action_dim: int) -> ValueFunction:
    """A value function of zero."""
    r, gp = len(subspace.dims), ValueGP(jnp.zeros((2, count)), jnp.zeros(2), jnp.zeros(2))
    return ValueFunction(
        subspace,
        jnp.zeros((count, r)),
        gp,
        jnp.zeros((2, action_dim, count)),
        jnp.zeros(r),
        jnp.zeros(r),
    )
