"""The command line, statistics, plots and the report."""

import lazy_loader

# `mg.plots` is an attribute of this package. It loads on first use, since it imports matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["plots"])
