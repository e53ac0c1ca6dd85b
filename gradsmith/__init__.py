"""Fast, exact, readable gradient code from ordinary NumPy.

The names in `__all__` are public. Everything else, submodules included, is private. The examples in
their docstrings assume `import numpy as np` and `import gradsmith as gs`.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any

from gradsmith.old_names import OldModules

__version__ = "0.1.0"

# Each module loads when one of its names is first used, which keeps the import fast.
_EXPORTS = {
    "api.gradient_checks": ["check_grads"],
    "compiler.dispatch": ["RecompileWarning"],
    "api.derivatives": ["elementwise_grad", "grad", "jit", "value_and_grad", "vjp"],
    "api.custom_rules": ["custom_vjp", "define_op", "rule", "rules", "vjp_rule"],
    "api.control_flow": [
        "assign_out_",
        "checkpoint",
        "cond",
        "scan",
        "stop_gradient",
        "while_loop",
    ],
    "api.sympy_functions": ["from_sympy", "lambdify", "to_sympy"],
    "api.graph_functions": ["function"],
    "api.symbolic_graphs": ["decompose", "gradients", "graph", "tensor"],
    "api.data_parallel": ["data_parallel"],
    "api.jacobians": ["hessian", "hvp", "jacobian", "jvp"],
    "api.defaults": ["set_defaults"],
    "api.vmap": ["vmap"],
    "api.implicit": ["implicit"],
    "api.frameworks": ["as_jax", "as_pytensor", "as_torch"],
    "rewrite.verify": ["verify"],
    "symbolic.errors": [
        "AccuracyWarning",
        "GradsmithError",
        "LimitError",
        "MissingGradientError",
        "ShapeError",
        "TraceError",
    ],
    "api.tree_functions": ["flatten", "register_tree", "tree_map"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted([*_HOMES, "nn"])  # noqa: PLE0605
sys.meta_path.append(OldModules())


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'gradsmith' has no attribute {name!r}")
    from gradsmith.compiler.interrupts import finishing_imports

    with finishing_imports():
        home = importlib.import_module(f"gradsmith.{_HOMES.get(name, name)}")
    globals()[name] = getattr(home, name) if name in _HOMES else home
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
