"""PILCO's two swing-up benchmarks, with observation noise."""

import abc
import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarl_gp.envs.base import Environment, StepResult, validate_constants
from jaxmarl_gp.envs.integrators import integrate_rk4
from jaxmarl_gp.types import Spec, Transitions, wrap_angle

SUCCESS_STEPS = 10  # consecutive steps for which the tip must be within `success_distance`


@dataclasses.dataclass(frozen=True, kw_only=True)
class SwingUp(Environment):
    """Move a tip to its target. The state is (position, velocity) of each of two joints, in SI.

    Attributes:
        mass: The mass of each uniform rod.
        length: The length of each rod.
        period: The time for which inputs are held.
        noise_std: The standard deviation of the noise on each observed value.
    """

    mass: float = 0.5
    length: float = 0.5
    gravity: float = 9.82
    period: float = 0.1
    noise_std: float = 0.01

    initial_mean: ClassVar[tuple[float, ...]]
    initial_std: ClassVar[tuple[float, ...]]
    reward_width: ClassVar[float]
    success_distance: ClassVar[float]

    def __post_init__(self) -> None:
        validate_constants(self, "mass length period", nonnegative="noise_std", real="gravity")

    @abc.abstractmethod
    def compute_acceleration(self, position: Array, velocity: Array, action: Array) -> Array: ...

    @abc.abstractmethod
    def compute_squared_distance(self, state: Array) -> Array:
        """The squared distance of the tip from its target."""

    def reset(self, key: Array) -> tuple[Array, Array]:
        perturbation, noise = jax.random.normal(key, (2, 4))
        state = jnp.array(self.initial_mean) + jnp.array(self.initial_std) * perturbation
        return state, self._observe_state(state, noise)

    def step(self, state: Array, action: Array, key: Array) -> StepResult:
        action = jnp.clip(action, jnp.array(self.spec.action_low), jnp.array(self.spec.action_high))

        def compute_derivative(state: Array) -> Array:
            acceleration = self.compute_acceleration(state[::2], state[1::2], action)
            return jnp.stack([state[1::2], acceleration], axis=1).ravel()

        next_state = integrate_rk4(compute_derivative, state, self.period)
        obs = self._observe_state(next_state, jax.random.normal(key, (4,)))
        return next_state, obs, self.reward(state, action, next_state), jnp.array(False)

    def reward(self, obs: Array, action: Array, next_obs: Array) -> Array:
        """The reward function, which the published learners are given."""
        return self._compute_reward(self.compute_squared_distance(next_obs))

    def judge(self, episode: Transitions) -> tuple[Array, Array]:
        # Rewards come from the true state, so they determine the true distance.
        near = episode.valid & (episode.reward > self._compute_reward(self.success_distance**2))
        padded = jnp.pad(near, (0, SUCCESS_STEPS)).astype(float)
        succeeds = jnp.convolve(padded, jnp.ones(SUCCESS_STEPS), "valid") == SUCCESS_STEPS
        steps = jnp.where(succeeds.any(), succeeds.argmax() + 1, episode.valid.sum())
        return succeeds.any().astype(float), steps.astype(float)

    def _compute_reward(self, squared_distance: Array | float) -> Array:
        return jnp.expm1(-squared_distance / (2 * self.reward_width**2))

    def _observe_state(self, state: Array, noise: Array) -> Array:
        obs = state + self.noise_std * noise
        return jnp.where(jnp.array([i in self.spec.angles for i in range(4)]), wrap_angle(obs), obs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CartPole(SwingUp):
    """A rod on a cart with viscous friction. The state is (x, ẋ, θ, θ̇), with θ = 0 hanging."""

    cart_mass: float = 0.5
    friction: float = 0.1

    initial_mean = (0.0, 0.0, 0.0, 0.0)
    initial_std = (0.01, 0.01, 0.01, 0.01)
    reward_width = 0.25
    success_distance = 0.08

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_constants(self, positive="cart_mass", nonnegative="friction")

    @property
    def spec(self) -> Spec:
        return Spec(
            state_dim=4,
            action_low=(-10.0,),
            action_high=(10.0,),
            trial_steps=30,
            angles=(2,),
            supports_set_state=True,
            goal=(0.0, 0.0, -math.pi, 0.0),
        )

    def compute_acceleration(self, position: Array, velocity: Array, action: Array) -> Array:
        mass, total_mass, gravity = self.mass, self.cart_mass + self.mass, self.gravity
        sin, cos = jnp.sin(position[1]), jnp.cos(position[1])
        force = action[0] - self.friction * velocity[0]
        centripetal = mass * self.length * velocity[1] ** 2 * sin
        cart = 2 * centripetal + 3 * mass * gravity * sin * cos + 4 * force
        rod = -(3 * centripetal * cos + 6 * total_mass * gravity * sin + 6 * force * cos)
        return jnp.stack([cart, rod / self.length]) / (4 * total_mass - 3 * mass * cos**2)

    def compute_squared_distance(self, state: Array) -> Array:
        x, angle = state[..., 0], state[..., 2]
        return (x + self.length * jnp.sin(angle)) ** 2 + (self.length * (1 + jnp.cos(angle))) ** 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class DoublePendulum(SwingUp):
    """Two actuated rods. The state is (θ1, θ̇1, θ2, θ̇2), with absolute angles from upright."""

    initial_mean = (math.pi, 0.0, math.pi, 0.0)
    initial_std = (0.01, 0.1, 0.01, 0.1)
    reward_width = 0.5
    success_distance = 0.22

    @property
    def spec(self) -> Spec:
        return Spec(
            state_dim=4,
            action_low=(-2.0, -2.0),
            action_high=(2.0, 2.0),
            trial_steps=30,
            angles=(0, 2),
            supports_set_state=True,
            goal=(0.0, 0.0, 0.0, 0.0),
        )

    def compute_acceleration(self, position: Array, velocity: Array, action: Array) -> Array:
        inertia, relative_angle = self.mass * self.length**2, position[0] - position[1]
        inner, outer, coupling = 4 / 3 * inertia, inertia / 3, inertia / 2 * jnp.cos(relative_angle)
        gravity = self.mass * self.gravity * self.length * jnp.array([1.5, 0.5]) * jnp.sin(position)
        squares = jnp.stack([-(velocity[1] ** 2), velocity[0] ** 2])
        first, second = gravity + inertia / 2 * jnp.sin(relative_angle) * squares + action
        adjugate = jnp.stack([outer * first - coupling * second, inner * second - coupling * first])
        return adjugate / (inner * outer - coupling**2)

    def compute_squared_distance(self, state: Array) -> Array:
        angles = state[..., ::2]
        return self.length**2 * (jnp.sin(angles).sum(-1) ** 2 + (2 - jnp.cos(angles).sum(-1)) ** 2)
