"""`set_defaults`: what a keyword means where no transformation gives it."""

from __future__ import annotations

import contextlib

from gradsmith.compiler.cache import forget_entries
from gradsmith.compiler.options import DEFAULTS, checked_backend


def set_defaults(*, backend: str | None = None) -> contextlib.AbstractContextManager[object]:
    """Set keywords' defaults for all threads: from now on, or in a `with` until its end.

    Functions made earlier follow too. A keyword given to a transformation wins.

    Parameters
    ----------
    backend : {"numpy", "native"}, optional
        At first it is the environment variable `GRADSMITH_BACKEND`, or else "numpy".

    Examples
    --------
    >>> with gs.set_defaults(backend="numpy"):
    ...     gs.grad(np.sin)(0.0)
    np.float64(1.0)
    """
    restoring = contextlib.ExitStack()
    if backend is not None:
        chosen = checked_backend(backend)
        restoring.callback(_set_backend, DEFAULTS.backend)
        _set_backend(chosen)
    return restoring


def _set_backend(backend: str) -> None:
    DEFAULTS.backend = backend
    forget_entries()
