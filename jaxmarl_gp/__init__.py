"""Gaussian-process model-based reinforcement learning in JAX.

The names in `__init__.pyi` load on first use, so that `jaxmarl-gp --help` does not import JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
