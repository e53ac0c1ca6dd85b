"""The private modules and ops that stored pickles name, served from where their contents live now.

Pickle imports a module and reads a name from it, also outside our own payloads, as for a pickled
`gs.grad` or error. So the old modules are an import hook, which Python asks last.
"""

from __future__ import annotations

import importlib
import types
from importlib.machinery import ModuleSpec

# Format 1. Both sides are relative to `gradsmith`.
_MODULES = {
    "cache": "compiler.cache",
    "checking": "api.gradient_checks",
    "compiled": "api.compiled",
    "derivatives": "api.derivatives",
    "extending": "api.custom_rules",
    "flow": "api.control_flow",
    "formulas": "api.sympy_functions",
    "functions": "api.graph_functions",
    "graphs": "api.symbolic_graphs",
    "jacobians": "api.jacobians",
    "mapping": "api.vmap",
    "parallel": "api.data_parallel",
    "symbolic.control": "symbolic.tracer.bodies",
    "symbolic.dims": "symbolic.ir.dims",
    "symbolic.formulas": "symbolic.sympy_bridge",
    "symbolic.formulas.calls": "symbolic.sympy_bridge.function_table",
    "symbolic.formulas.formula": "symbolic.sympy_bridge.formula",
    "symbolic.formulas.program": "symbolic.sympy_bridge.call_list",
    "symbolic.formulas.reading": "symbolic.sympy_bridge.from_sympy",
    "symbolic.leaves": "symbolic.ir.leaves",
    "symbolic.spellings": "symbolic.scipy_api",
    "symbolic.spellings.special": "symbolic.scipy_api.scipy_special",
    "symbolic.tensor": "symbolic.tracer.tensor",
    "symbolic.types": "symbolic.ir.types",
    "tracing": "capture.tracing",
    "trees": "api.tree_functions",
}
# The names that changed, or that went elsewhere than the rest of their module.
_NAMES: dict[str, str] = {
    "compiled.RecompileWarning": "compiler.dispatch.RecompileWarning",
    "symbolic.formulas.program.Program": "symbolic.sympy_bridge.call_list.CallList",
    "symbolic.formulas.program.Step": "symbolic.sympy_bridge.call_list.Call",
}
# The ops that are gone, each as the ops that compute it, innermost first.
OLD_OPS = {
    "gompertz": ("exp", "negative", "exp"),
    "radicand_product": ("multiply",),
    "radicand_quotient": ("divide",),
    "radicand_square": ("square",),
    "tail_quotient": ("divide",),
}


class OldModules:
    """The finder and loader of those modules."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != "gradsmith" or old not in _MODULES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        old = module.__name__.removeprefix("gradsmith.")

        def look_up(name: str) -> object:
            path = _NAMES.get(f"{old}.{name}", f"{_MODULES[old]}.{name}")
            home, _, new_name = path.rpartition(".")
            return getattr(importlib.import_module(f"gradsmith.{home}"), new_name)

        vars(module)["__getattr__"] = look_up
