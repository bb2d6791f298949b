"""A pole on a stack of carts, each pushed by its own agent (Chen et al. 2013, eqs. 14-19).

The state is (θ, θ̇, x1, ẋ1, x2, ẋ2, ...), with θ = 0 upright. Cart 1 carries the pole.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarl_gp.envs.base import Environment, StepResult, validate_constants
from jaxmarl_gp.envs.companions import Companion, get_trial_companions, sample_companion_actions
from jaxmarl_gp.envs.integrators import integrate_rk4
from jaxmarl_gp.types import Spec, Transitions, validate_integer, wrap_angle


@dataclasses.dataclass(frozen=True)
class Push:
    """A companion's force, drawn from N(constant + sine · sin θ + angle · θ, variance)."""

    constant: float = 0.0
    sine: float = 0.0
    angle: float = 0.0
    variance: float = 0.1

    def __post_init__(self) -> None:
        validate_constants(self, nonnegative="variance", real="constant sine angle")

    def __call__(self, obs: Array, key: Array) -> Array:
        return self.mean(obs) + jnp.sqrt(self.variance) * jax.random.normal(key)

    def mean(self, obs: Array) -> Array:
        return self.constant + self.sine * jnp.sin(obs[0]) + self.angle * obs[0]


SECOND_CART, FURTHER_CART = Push(sine=-1.0), Push(angle=-0.2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiCartPoleTeam(Environment):
    """Swing the pole up and balance it. The action is the force on every cart. Units are SI.

    Attributes:
        carts: The number of carts.
        max_force: The bound of a learner's force.
        success_from: The step from which |θ| ≤ 0.2 must hold for an episode to succeed.
        rest: Whether cart 1 must also come to rest: |ẋ1| ≤ 0.5 from step 30.
        period: The time for which forces are held.
    """

    carts: int = 3
    max_force: float = 2.5
    success_from: int = 25
    rest: bool = False
    pole_mass: float = 0.1
    first_cart_mass: float = 1.0
    other_cart_mass: float = 2.0
    half_length: float = 0.5
    gravity: float = 9.81
    period: float = 0.2

    def __post_init__(self) -> None:
        for name in ("carts", "success_from"):
            object.__setattr__(self, name, validate_integer(name, getattr(self, name)))
        if self.rest not in (True, False):
            raise ValueError(f"rest must be True or False, got {self.rest!r}")
        validate_constants(
            self,
            positive="max_force pole_mass first_cart_mass other_cart_mass half_length period",
            real="gravity",
        )

    @property
    def spec(self) -> Spec:
        state_dim = 2 + 2 * self.carts
        return Spec(
            state_dim=state_dim,
            action_low=(-self.max_force,) * self.carts,
            action_high=(self.max_force,) * self.carts,
            trial_steps=25,
            angles=(0,),
            seats=(1,) * self.carts,
            supports_set_state=True,
            goal=(0.0,) * state_dim,
        )

    @property
    def eval_steps(self) -> int:
        return 50

    def reset(self, key: Array) -> tuple[Array, Array]:
        angle, angular_velocity = 0.01 * jax.random.normal(key, (2,))
        pole = jnp.stack([wrap_angle(jnp.pi + angle), angular_velocity])
        state = jnp.pad(pole, (0, 2 * self.carts))
        return state, state

    def step(self, state: Array, action: Array, key: Array) -> StepResult:
        action = jnp.clip(action, -self.max_force, self.max_force)
        forces = jnp.append(action, self.get_companion_action(state, key))
        next_state = self.apply_forces(state, forces)
        return next_state, next_state, self.reward(state, action, next_state), jnp.array(False)

    def apply_forces(self, state: Array, forces: Array) -> Array:
        """The state (2 + 2 carts,) one period later, under constant forces (carts,): eqs. 14-17."""
        mass, period = self.first_cart_mass + self.pole_mass, self.period
        arm = self.pole_mass * self.half_length / mass  # from cart 1 to the center of mass
        lower_accelerations = jnp.cumsum(forces[:0:-1])[::-1] / self.other_cart_mass
        acceleration = (forces[0] + self.first_cart_mass * lower_accelerations[:1].sum()) / mass

        def compute_pole_derivative(pole: Array) -> Array:
            sin, cos = jnp.sin(pole[0]), jnp.cos(pole[0])
            torque = self.gravity * sin - cos * (acceleration + arm * pole[1] ** 2 * sin)
            return jnp.stack([pole[1], torque / (4 / 3 * self.half_length - arm * cos**2)])

        def compute_center_offset(pole: Array) -> Array:
            return arm * jnp.stack([jnp.sin(pole[0]), pole[1] * jnp.cos(pole[0])])

        # Only the pole needs integrating: the lower carts, and the center of mass of the pole and
        # its cart, accelerate uniformly.
        pole = integrate_rk4(compute_pole_derivative, state[:2], period)
        x, v = state[2:].reshape(-1, 2).at[0].add(compute_center_offset(state[:2])).T
        a = jnp.append(acceleration, lower_accelerations)
        carts = jnp.stack([x + period * v + period**2 / 2 * a, v + period * a], axis=1)
        carts = carts.at[0].add(-compute_center_offset(pole))
        return jnp.append(pole.at[0].set(wrap_angle(pole[0])), carts)

    def reward(self, obs: Array, action: Array, next_obs: Array) -> Array:
        """Eqs. 18 and 19, on the next state."""
        upright = jnp.expm1(-25 * (1 - jnp.cos(next_obs[..., 0])))
        return upright + 0.1 * jnp.expm1(-(next_obs[..., 3] ** 2)) if self.rest else upright

    def judge(self, episode: Transitions) -> tuple[Array, Array]:
        def find_settling_step(condition: Array) -> Array:
            steps = jnp.arange(1, len(condition) + 1)
            return 1 + jnp.max(jnp.where(episode.valid & ~condition, steps, 0))

        length = episode.valid.sum()
        upright_step = find_settling_step(jnp.abs(episode.next_obs[:, 0]) <= 0.2)
        success = upright_step <= jnp.minimum(self.success_from, length)
        if self.rest:
            success &= find_settling_step(jnp.abs(episode.next_obs[:, 3]) <= 0.5) <= 30
        return success.astype(float), jnp.minimum(upright_step, length).astype(float)

    def forces(self, episode: Transitions) -> Array:
        """The force on every cart at each step (n, carts), the companions' included."""
        accelerations = (episode.next_obs - episode.obs)[..., 5::2] / self.period
        first = jnp.clip(episode.action[..., :1], -self.max_force, self.max_force)
        others = -self.other_cart_mass * jnp.diff(accelerations, append=0.0)
        return jnp.append(first, others, axis=-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiCartPole(MultiCartPoleTeam):
    """The paper's task: the action is the force on cart 1, and companions push the others.

    Attributes:
        companions: Policies `(obs, key) -> force` of cart 2, cart 3 and so on, with no force
            limit. Carts beyond those given act as in the paper.
    """

    max_force: float = 10.0
    success_from: int = 15
    companions: Sequence[Companion] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "companions", tuple(self.companions))
        if len(self.companions) >= self.carts:
            raise ValueError(
                f"carts={self.carts} allows at most {self.carts - 1} companions, "
                f"got {len(self.companions)}"
            )

    @property
    def spec(self) -> Spec:
        return dataclasses.replace(
            super().spec.get_agent_spec(0),
            companion_low=(-math.inf,) * (self.carts - 1),
            companion_high=(math.inf,) * (self.carts - 1),
        )

    def at_trial(self, trial: Array) -> Self:
        return dataclasses.replace(self, companions=get_trial_companions(self.companions, trial))

    def get_companion_action(self, state: Array, key: Array) -> Array:
        return sample_companion_actions(self._all_companions, state, key)

    def successor(self, obs: Array, action: Array) -> Array:
        """The next state (..., state_dim) if every companion's force were its `mean(obs)`."""

        def apply_mean_forces(obs: Array, action: Array) -> Array:
            means = [companion.mean(obs) for companion in self._all_companions]  # type: ignore[attr-defined]
            action = jnp.clip(action, -self.max_force, self.max_force)
            return self.apply_forces(obs, jnp.hstack([action, *means]))

        return jnp.vectorize(apply_mean_forces, signature="(s),(a)->(s)")(obs, action)

    @property
    def _all_companions(self) -> tuple[Companion, ...]:
        defaults = (SECOND_CART, *[FURTHER_CART] * self.carts)
        return (*self.companions, *defaults[len(self.companions) : self.carts - 1])
