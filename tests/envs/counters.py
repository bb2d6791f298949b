"""Counting environments of each library, whose transitions are known exactly."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pettingzoo
from gymnasium import spaces
from gymnax.environments import environment as gymnax_base
from gymnax.environments import spaces as gymnax_spaces
from jaxmarl.environments import spaces as jaxmarl_spaces
from jaxmarl.environments.multi_agent_env import MultiAgentEnv

import jaxmarl_gp as mg
from jaxmarl_gp import envs

UNIT_BOX, UNBOUNDED_BOX = spaces.Box(-1, 1, (1,)), spaces.Box(-np.inf, np.inf, (1,))
BOUNDS = {"action_low": -1, "action_high": 1}


class GymnasiumCounter(gymnasium.Env):
    """x' = x + 1 for 5 steps, in one reused float32 array, with an integer reward."""

    def __init__(self, observations=UNBOUNDED_BOX, actions=UNIT_BOX, terminates=False):
        self.observation_space, self.action_space, self.terminates = (
            observations,
            actions,
            terminates,
        )
        self.x = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.x[:] = 0
        return self.x, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.x += 1
        return self.x, 1, self.terminates and self.x[0] == 5, self.x[0] == 5, {}


class GymnaxCounter(gymnax_base.Environment):
    default_params = gymnax_base.EnvParams(max_steps_in_episode=5)

    def reset_env(self, key, params):
        return jnp.zeros(1, jnp.float32), gymnax_base.EnvState(time=0)

    def step_env(self, key, state, action, params):
        return jnp.float32([state.time + 1]), state.replace(time=state.time + 1), 1, False, {}

    def action_space(self, params):
        return gymnax_spaces.Box(-1, 1, (1,))

    observation_space = action_space


class JaxmarlCounter(MultiAgentEnv):
    """Agent i sees 100 i + x and is rewarded with its own action."""

    def __init__(self, agents=2, max_steps=5):
        super().__init__(agents)
        self.max_steps = max_steps
        self.action_spaces = dict.fromkeys(self.agents, jaxmarl_spaces.Box(-20, 20, (1,)))
        self.observation_spaces = self.action_spaces

    def reset(self, key):
        return self.get_obs(0), 0

    def get_obs(self, x):
        return {agent: jnp.float32([100 * i + x]) for i, agent in enumerate(self.agents)}

    def step_env(self, key, x, actions):
        return self.get_obs(x + 1), x + 1, actions, {"__all__": x + 1 >= 5}, {}


class PettingZooCounter(pettingzoo.ParallelEnv):
    def __init__(self, agents=2, exiting_agent=None):
        self.possible_agents, self.exiting_agent = (
            [f"agent_{i}" for i in range(agents)],
            exiting_agent,
        )

    def action_space(self, agent):
        return spaces.Box(-20, 20, (1,))

    observation_space = action_space

    def get_observations(self):
        return {agent: np.float32([100 * int(agent[6:]) + self.x]) for agent in sorted(self.agents)}

    def reset(self, seed=None, options=None):
        self.agents, self.x = self.possible_agents, 0
        return self.get_observations(), {}

    def step(self, actions):
        self.x += 1
        exits = {agent: agent == self.exiting_agent and self.x == 3 for agent in self.agents}
        return self.get_observations(), actions, exits, dict.fromkeys(self.agents, self.x == 5), {}


def select_zero_action(obs, key):
    return jnp.zeros(1)


def run_episode(env, action, steps=None):
    """The transitions of one episode under a constant action."""
    action, rows = np.array(action, float), []
    if isinstance(env, envs.HostEnvironment):
        simulator = env.open()
        obs = simulator.reset(0)
    else:
        simulator = envs.to_gymnasium(env)
        obs, _ = simulator.reset(seed=0)
    for _ in range(steps or env.spec.trial_steps):
        next_obs, reward, terminated, truncated, *_ = simulator.step(action)
        rows.append((obs, action, reward, next_obs, terminated, 1, True))
        obs = next_obs
        if terminated or truncated:
            break
    simulator.close()
    return mg.Transitions(*map(np.array, zip(*rows, strict=True)))
