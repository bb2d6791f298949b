"""Bellman backups, value iteration and trajectory optimization on any fitted model."""

from jaxmarl_gp.model_protocols import Experience, Planner, Query
from jaxmarl_gp.objective import Objective
from jaxmarl_gp.planning.lookahead import LookaheadPlanner

__all__ = ["Experience", "LookaheadPlanner", "Objective", "Planner", "Query"]
