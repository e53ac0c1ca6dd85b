"""`set_defaults`: what a keyword means where no transformation gives it."""

from __future__ import annotations

import contextlib

from gradsmith.compiler.cache import forget_entries
from gradsmith.compiler.options import DEFAULTS, Options


def set_defaults(
    *, backend: str | None = None, recheck: str | None = None
) -> contextlib.AbstractContextManager[object]:
    """Set keywords' defaults for all threads: from now on, or in a `with` until its end.

    Functions made earlier follow too. A keyword given to a transformation wins.

    Parameters
    ----------
    backend : {"numpy", "native"}, optional
        At first it is the environment variable `GRADSMITH_BACKEND`, or else "numpy".
    recheck : {"auto", "always", "never"}, optional
        At first it is "auto".

    Examples
    --------
    >>> with gs.set_defaults(backend="numpy"):
    ...     gs.grad(np.sin)(0.0)
    np.float64(1.0)
    """
    options, restoring = Options.checked(backend=backend, recheck=recheck), contextlib.ExitStack()
    for name in ("backend", "recheck"):
        if (chosen := getattr(options, name)) is not None:
            restoring.callback(_set_default, name, getattr(DEFAULTS, name))
            _set_default(name, chosen)
    return restoring


def _set_default(name: str, value: str) -> None:
    setattr(DEFAULTS, name, value)
    forget_entries()
