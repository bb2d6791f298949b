"""Learners by the names that the command line and sweeps use."""

import pkgutil
from collections.abc import Callable

from jaxmarl_gp.protocols import Learner


def _import_on_call(name: str) -> Callable[..., Learner]:
    """A factory that imports only the learner that is requested."""
    return lambda **settings: pkgutil.resolve_name(f"{__name__}.{name}")(**settings)


LEARNERS = {
    "cpt": _import_on_call("cpt:CPT"),
    "cpt-paper": _import_on_call("cpt_paper:PaperCPT"),
    "dil": _import_on_call("dil:DIL"),
    "identification": _import_on_call("identification:Identification"),
    "lqr": _import_on_call("lqr:LQR"),
    "mlpr": _import_on_call("mlpr:MLPR"),
    "q-average": _import_on_call("mlpr:make_q_average"),
    "q-learning": _import_on_call("mlpr:make_q_learning"),
}
