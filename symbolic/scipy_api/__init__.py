"""SciPy's calls, written with ops. Importing this package registers them all, and NumPy's."""

import importlib
import pkgutil

import gradsmith.symbolic.numpy_api  # noqa: F401

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
