"""The built-in rules. Importing this package declares them all.

Modules are imported in alphabetical order, and the order of identities breaks ties in extraction.
"""

import importlib
import pkgutil

import gradsmith.symbolic.scipy_api  # noqa: F401  (rules are written in NumPy)

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
