"""SciPy's solvers: their overloads, their ops and rules, and the algorithms that serve them.

They trace the user's callbacks, so they sit above `capture`. Importing this package imports none of
them: that waits until a trace meets a function from one of the modules below.
"""

import functools
import importlib
import pkgutil

from gradsmith.symbolic.tracer.registry import load_on_use


@functools.cache
def load_solvers() -> None:
    """Register every solver's overloads, ops and rules."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)


load_on_use(("scipy.integrate", "scipy.optimize", "scipy.sparse.linalg"), load_solvers)
