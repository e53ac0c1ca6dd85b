"""What converted code calls while it is traced. `hooks` lists it all; start at `calls.callee`.

Calls, operators and control flow run users' methods, which are converted in turn, so the modules
behind the hooks are mutually recursive.
"""

from gradsmith.capture.runtime import builtin_overloads  # noqa: F401  (registers them)
