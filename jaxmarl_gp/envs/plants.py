"""Six single-input plants that track a set-point, with noise, hidden state, delay and limits."""

import abc
import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarl_gp.envs.base import Environment, StepResult, validate_constants
from jaxmarl_gp.envs.integrators import integrate_rk4
from jaxmarl_gp.objective import TrackingReward
from jaxmarl_gp.types import Spec, Transitions

TRIAL_STEPS, SETPOINT_STEPS, SETTLED_STEPS = 40, 20, 5


class PlantState(NamedTuple):
    physical: Array  # the measured variables, then the hidden ones
    setpoint: Array  # ()
    previous_action: Array  # ()
    step: Array  # () int


class Plant(Environment):
    """The action is within ±1. The observation is the measured variables, then the set-point.

    The reward is minus the squared error of the true output after a step, against the set-point
    that was observed before it.
    """

    noise_std: float
    period: float
    measured_dim: ClassVar[int] = 1
    output_index: ClassVar[int] = 0
    setpoint_range: ClassVar[tuple[float, float]] = (0.0, 0.0)  # drawn every SETPOINT_STEPS
    measurement_high: ClassVar[tuple[float, ...]] = ()
    action_change_weight: ClassVar[float] = 0.0

    @abc.abstractmethod
    def sample_initial_state(self, key: Array) -> Array: ...

    @abc.abstractmethod
    def advance_state(self, state: PlantState, u: Array) -> Array:
        """The physical state one step later, under the scalar input `u`."""

    @property
    def spec(self) -> Spec:
        return Spec(
            state_dim=self.measured_dim + 1,
            action_low=-1,
            action_high=1,
            trial_steps=TRIAL_STEPS,
            exogenous=self.measured_dim,
            state_high=self.measurement_high and (*self.measurement_high, math.inf),
        )

    @property
    def eval_episodes(self) -> int:
        return 10

    @property
    def reward(self) -> TrackingReward:
        return TrackingReward(self.output_index, self.measured_dim, self.action_change_weight)

    def reset(self, key: Array) -> tuple[PlantState, Array]:
        state_key, setpoint_key, noise_key = jax.random.split(key, 3)
        physical, setpoint = self.sample_initial_state(state_key), self._draw_setpoint(setpoint_key)
        state = PlantState(physical, setpoint, jnp.zeros(()), jnp.zeros((), int))
        return state, self._observe_state(state, noise_key)

    def step(self, state: Any, action: Array, key: Array) -> StepResult:
        setpoint_key, noise_key = jax.random.split(key)
        u, step = jnp.clip(action[0], -1, 1), state.step + 1
        physical = self.advance_state(state, u)
        cost = (physical[self.output_index] - state.setpoint) ** 2
        cost += self.action_change_weight * (u - state.previous_action) ** 2
        changes = step % SETPOINT_STEPS == 0
        setpoint = jnp.where(changes, self._draw_setpoint(setpoint_key), state.setpoint)
        state = PlantState(physical, setpoint, u, step)
        return state, self._observe_state(state, noise_key), -cost, jnp.array(False)

    def compute_settled_error(self, episode: Transitions) -> Array:
        """The mean absolute true error in the 5 steps before each set-point change and the end."""
        changes = jnp.diff(jnp.clip(episode.action[..., 0], -1, 1), prepend=0.0)
        squared_errors = -episode.reward - self.action_change_weight * changes**2
        low, high = self.setpoint_range
        interval = SETPOINT_STEPS if low < high else TRIAL_STEPS
        settled = jnp.arange(TRIAL_STEPS) % interval >= interval - SETTLED_STEPS
        return jnp.sqrt(jnp.maximum(squared_errors, 0)).mean(-1, where=settled)

    def _draw_setpoint(self, key: Array) -> Array:
        return jax.random.uniform(key, (), float, *self.setpoint_range)

    def _observe_state(self, state: PlantState, key: Array) -> Array:
        noise = self.noise_std * jax.random.normal(key, (self.measured_dim,))
        return jnp.append(state.physical[: self.measured_dim] + noise, state.setpoint)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwoTank(Plant):
    """A pump fills tank 1, which drains into tank 2. Control h2; neither level may exceed 20 cm.

    Lengths are in cm. `leak` is an additional outflow from tank 2, as a fraction of its drain's.
    """

    leak: float = 0.0
    tank_area: float = 28.0
    outlet_area: float = 0.071
    pump_gain: float = 9.99
    gravity: float = 981.0
    period: float = 15.0
    noise_std: float = 0.02

    measured_dim, output_index, setpoint_range = 2, 1, (6.0, 14.0)
    measurement_high = (20.0, 20.0)

    def __post_init__(self) -> None:
        validate_constants(self, "tank_area outlet_area pump_gain gravity period", "leak noise_std")

    def sample_initial_state(self, key: Array) -> Array:
        return jnp.full(2, self._draw_setpoint(key))

    def advance_state(self, state: PlantState, u: Array) -> Array:
        def compute_derivative(levels: Array) -> Array:
            q1, q2 = self.outlet_area * jnp.sqrt(2 * self.gravity * jnp.maximum(levels, 1e-12))
            net_flows = jnp.stack([self.pump_gain * (u + 1) - q1, q1 - (1 + self.leak) * q2])
            return net_flows / self.tank_area

        return jnp.maximum(integrate_rk4(compute_derivative, state.physical, self.period), 0)


class _DampedMass(Plant):
    """ẋ = v and v̇ = gain · u − damping · v."""

    gain: float
    damping: float

    def __post_init__(self) -> None:
        validate_constants(self, "period", "damping noise_std", real="gain")

    def advance_state(self, state: PlantState, u: Array) -> Array:
        def compute_derivative(x: Array) -> Array:
            return jnp.stack([x[1], self.gain * u - self.damping * x[1]])

        return integrate_rk4(compute_derivative, state.physical, self.period)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Servo(_DampedMass):
    """Return an angle to 0. The velocity is hidden, and the input is delayed by one step."""

    gain: float = 10.0
    damping: float = 1.5
    period: float = 0.1
    noise_std: float = 0.005

    def sample_initial_state(self, key: Array) -> Array:
        offset = jax.random.uniform(key, minval=-1, maxval=1)
        return jnp.stack([offset + jnp.copysign(0.5, offset), 0.0])

    def advance_state(self, state: PlantState, u: Array) -> Array:
        return super().advance_state(state, state.previous_action)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Carriage(_DampedMass):
    """Move to x = 0.9 without passing the limit at x = 1. Both x and v are measured."""

    gain: float = 3.0
    damping: float = 0.5
    period: float = 0.1
    noise_std: float = 0.002

    measured_dim, setpoint_range, measurement_high = 2, (0.9, 0.9), (1.0, math.inf)

    def sample_initial_state(self, key: Array) -> Array:
        return jnp.stack([jax.random.uniform(key, minval=-0.5, maxval=0.3), 0.0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Motor(Plant):
    """Control a speed: ẇ = gain · u − damping · w − drag · w |w|. The cost includes (Δu)²."""

    gain: float = 8.0
    damping: float = 3.0
    drag: float = 2.0
    period: float = 0.05
    noise_std: float = 0.005

    setpoint_range, action_change_weight = (-1.0, 1.0), 1.0

    def __post_init__(self) -> None:
        validate_constants(self, "period", "damping drag noise_std", real="gain")

    def sample_initial_state(self, key: Array) -> Array:
        return jnp.zeros(1)

    def advance_state(self, state: PlantState, u: Array) -> Array:
        def compute_derivative(w: Array) -> Array:
            return self.gain * u - self.damping * w - self.drag * w * jnp.abs(w)

        return integrate_rk4(compute_derivative, state.physical, self.period)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Heater(Plant):
    """Three first-order lags in series, heated by gain · (u + bias). Raise x1 from −20 to 0."""

    rate: float = 0.4
    gain: float = 50.0
    bias: float = 0.6
    noise_std: float = 0.0

    measured_dim = 3

    def __post_init__(self) -> None:
        validate_constants(self, "rate", "noise_std", real="gain bias")

    def sample_initial_state(self, key: Array) -> Array:
        return jnp.full(3, -20.0, float)

    def advance_state(self, state: PlantState, u: Array) -> Array:
        x = state.physical
        return x + self.rate * (jnp.append(x[1:], self.gain * (u + self.bias)) - x)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arm(Plant):
    """Position a pendulum with Coulomb friction and an input dead zone. The velocity is hidden."""

    gravity: float = 9.81
    damping: float = 0.5
    friction: float = 1.0
    gain: float = 16.0
    dead_zone: float = 0.1
    period: float = 0.1
    noise_std: float = 0.005

    setpoint_range = (-2.2, 2.2)

    def __post_init__(self) -> None:
        validate_constants(self, "period", "damping friction dead_zone noise_std", "gravity gain")

    def sample_initial_state(self, key: Array) -> Array:
        return jnp.zeros(2)

    def advance_state(self, state: PlantState, u: Array) -> Array:
        torque = self.gain * (u - jnp.clip(u, -self.dead_zone, self.dead_zone))

        def compute_derivative(x: Array) -> Array:
            resistance = self.damping * x[1] + self.friction * jnp.tanh(20 * x[1])
            return jnp.stack([x[1], torque - self.gravity * jnp.sin(x[0]) - resistance])

        # The friction reverses within a few milliseconds, which 10 substeps do not resolve.
        return integrate_rk4(compute_derivative, state.physical, self.period, substeps=40)
