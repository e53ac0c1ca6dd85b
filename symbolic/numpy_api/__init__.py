"""NumPy's calls, written with ops. Importing this package registers them all.

An overload has its function's name and the arguments that it supports. Start at `registration`;
`arguments` and `axes` hold the other helpers, and each further file one family of calls.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
