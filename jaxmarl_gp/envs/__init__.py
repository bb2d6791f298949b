"""Built-in tasks, the single-agent wrapper, and adapters to other libraries."""

from jaxmarl_gp.envs.adapters.export import to_gymnasium, to_pettingzoo
from jaxmarl_gp.envs.adapters.functions import from_functions
from jaxmarl_gp.envs.adapters.host_envs import from_gymnasium, from_pettingzoo
from jaxmarl_gp.envs.adapters.jax_envs import from_gymnax, from_jaxmarl
from jaxmarl_gp.envs.base import Environment, HostEnvironment, Simulator, Task
from jaxmarl_gp.envs.companions import Changing
from jaxmarl_gp.envs.gridworld import Gridworld
from jaxmarl_gp.envs.linear_system import LinearSystem
from jaxmarl_gp.envs.multi_cart_pole import MultiCartPole, MultiCartPoleTeam, Push
from jaxmarl_gp.envs.plants import Arm, Carriage, Heater, Motor, Servo, TwoTank
from jaxmarl_gp.envs.registry import make
from jaxmarl_gp.envs.single_agent_wrapper import Seat
from jaxmarl_gp.envs.swing_up import CartPole, DoublePendulum
from jaxmarl_gp.envs.tug import Tug

__all__ = [
    "Arm",
    "Carriage",
    "CartPole",
    "Changing",
    "DoublePendulum",
    "Environment",
    "Gridworld",
    "Heater",
    "HostEnvironment",
    "LinearSystem",
    "Motor",
    "MultiCartPole",
    "MultiCartPoleTeam",
    "Push",
    "Seat",
    "Servo",
    "Simulator",
    "Task",
    "Tug",
    "TwoTank",
    "from_functions",
    "from_gymnasium",
    "from_gymnax",
    "from_jaxmarl",
    "from_pettingzoo",
    "make",
    "to_gymnasium",
    "to_pettingzoo",
]
