"""All that a planner optimizes, and the reward functions that users pass to a learner."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarl_gp.action_encoding import decode_action
from jaxmarl_gp.model_protocols import FittedModel
from jaxmarl_gp.protocols import static
from jaxmarl_gp.types import Spec

# reward(obs, action, next_obs) for one transition, traceable by JAX
RewardFunction = Callable[[Array, Array, Array], Array]


@dataclasses.dataclass(frozen=True)
class TrackingReward:
    """Minus the squared error between outputs after a step and their set-points before it.

    Attributes:
        outputs: The observation dimensions to control.
        setpoints: For each output, the observation dimension that holds its set-point. Declare
            these in `Spec.exogenous`.
        action_change_weight: The weight of the squared change of action, which planners add to
            the cost. A call omits that term, since its arguments lack the previous action.
    """

    outputs: Any
    setpoints: Any
    action_change_weight: float = 0.0

    def __post_init__(self) -> None:
        for name in ("outputs", "setpoints"):
            object.__setattr__(self, name, tuple(map(int, np.ravel(getattr(self, name)))))
        object.__setattr__(self, "action_change_weight", float(self.action_change_weight))
        if not self.outputs or len(self.outputs) != len(self.setpoints):
            raise ValueError(
                "outputs and setpoints must have the same length, at least 1, got "
                f"{self.outputs} and {self.setpoints}"
            )
        if not 0 <= self.action_change_weight < np.inf:
            raise ValueError(
                f"action_change_weight must be finite and at least 0, got "
                f"{self.action_change_weight}"
            )

    def __call__(self, obs: Array, action: Array, next_obs: Array) -> Array:
        error = next_obs[..., np.array(self.outputs)] - obs[..., np.array(self.setpoints)]
        return -(error**2).sum(-1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    """Every term of the optimization, apart from the limits in the `Spec`.

    Each term beside the reward is zero at an equilibrium that the data covers.

    Attributes:
        reward: The reward function, or None for the model's.
        action_change_weight: The weight of the squared change of action in the cost.
        discount: γ. If None, lookahead is undiscounted and values use `get_discount`.
        caution: Uncertainty penalty. Each step costs caution · reward range · model uncertainty,
            where the uncertainty runs from 0 on the data to 1. An uncertain step also loses any
            reward above the best observed.
        optimism: UCB coefficient. Exploration adds optimism · reward_std to each reward.
        curiosity: Exploration adds curiosity · reward range · novelty, which runs from 0 to 1.
        limit_margin: The standard deviations by which predicted states must clear their limits.
        action_damping: With a saturating reward, each step of a lookahead costs
            action_damping · reward range · (action − the action at which the plan settles)².
    """

    reward: RewardFunction | None = static(None)
    action_change_weight: float = static(0.0)
    discount: float | None = None
    caution: float | None = None
    optimism: float = 0.0
    curiosity: float = 0.0
    limit_margin: float = 3.0
    action_damping: float = 0.0

    def compute_reward(
        self, model: FittedModel, state: Array, action: Array, next_state: Array
    ) -> Array:
        """The reward () of one transition in planning coordinates, without a terminal reward."""
        if self.reward is None:
            return model.predict_reward(state, action, next_state)
        applied = decode_action(model.spec, action)
        reward = self.reward(model.decode(state), applied, model.decode(next_state))
        return jnp.asarray(reward, float).reshape(())

    def get_discount(self, spec: Spec) -> Any:
        """γ of the value function. By default a trial's last reward has a weight of e⁻³."""
        default = min(float(np.exp(-3 / spec.trial_steps)), 0.99)
        return max(default, 0.85) if self.discount is None else self.discount


def validate_reward(spec: Spec, reward: RewardFunction) -> None:
    """Raise a ValueError unless JAX can trace `reward` to a scalar on this task."""
    if isinstance(reward, TrackingReward):
        if not set(reward.outputs) <= set(range(spec.state_dim)):
            raise ValueError(f"outputs {reward.outputs} must be from 0 to {spec.state_dim - 1}")
        if not set(reward.setpoints) <= set(spec.exogenous):
            raise ValueError(
                f"setpoints {reward.setpoints} must be in spec.exogenous, got {spec.exogenous}"
            )
    obs, action = (jax.ShapeDtypeStruct((n,), "float32") for n in (spec.state_dim, spec.action_dim))
    try:
        jax.eval_shape(lambda *step: jnp.reshape(reward(*step), ()), obs, action, obs)
    except (TypeError, IndexError) as error:
        raise ValueError(
            "reward must be a JAX function (obs, action, next_obs) -> scalar: "
            + str(error).splitlines()[0]
        ) from error


def is_saturating(rewards: Array, mask: Array, tolerance: float = 1e-3) -> Array:
    """Whether a quarter of the rewards (n,) above their minimum are within `tolerance` · range.

    Time spent at the goal does not dilute that: 8 rows suffice if they are a quarter of those in
    the lower half of the range.
    """
    floor = rewards.min(where=mask, initial=jnp.inf)
    span = rewards.max(where=mask, initial=-jnp.inf) - floor
    above = mask & (rewards > floor)
    low_count, faint_count = (
        jnp.sum(above & (rewards < floor + f * span)) for f in (0.5, tolerance)
    )
    return faint_count >= jnp.maximum(jnp.clip(above.sum() / 4, 2, 8), low_count / 4)
