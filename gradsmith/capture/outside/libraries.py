"""Telling users' code, which is converted and watched, from libraries, which are called as is."""

from __future__ import annotations

import functools
import sys
import sysconfig
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.tracer.public_names import public_name

# Code in any other installed package counts as the user's, since it may be plain NumPy too.
_PACKAGES = frozenset({
    "gradsmith", "numpy", "scipy", "sympy", "mpmath", "pandas", "numba", "dask", "distributed",
    "jax", "jaxlib", "torch", "autograd", "sklearn", "uarray", "matplotlib", "tqdm", "joblib",
    "IPython", "ipykernel", "pytest", "_pytest", "hypothesis",
})  # fmt: skip
_HOLD_DATA = frozenset(
    {"numpy", "scipy", "sklearn", "functools", "contextlib", "types", "queue", "_thread"}
)
# The only variables of libraries' modules that are watched.
PROCESS_STATE = frozenset({("os", "environ"), ("sys", "argv")})
# The standard library's methods that change nothing, and whose answers can change.
QUERIES = frozenset({
    "__subclasses__", "is_set", "is_alive", "locked", "qsize", "empty", "full", "done", "running",
    "cancelled", "getvalue", "isEnabledFor", "getEffectiveLevel",
})  # fmt: skip
BOUND_BUILTINS = (types.BuiltinMethodType, types.MethodWrapperType)
_CLOCKS = frozenset(
    f"time.{clock}{unit}"
    for clock in (
        "time",
        "perf_counter",
        "monotonic",
        "process_time",
        "thread_time",
        "clock_gettime",
    )
    for unit in ("", "_ns")
) | {"timeit.timeit", "timeit.repeat", "posix.times"}
_DATES = frozenset({"now", "today", "utcnow"})
_DATES_BY_DEFAULT = frozenset({"time.gmtime", "time.localtime", "time.ctime", "time.asctime"})
_RANDOM_MODULES = ("numpy.random", "random", "_random", "secrets", "uuid")
_SEEDED = frozenset({
    "default_rng", "RandomState", "Generator", "Random", "SeedSequence", "PCG64", "PCG64DXSM",
    "MT19937", "Philox", "SFC64",
})  # fmt: skip
_RANDOM_CALLS = frozenset({"rvs", "urandom", "getrandom"})

DRAWS = "draws random numbers, which would repeat once compiled; draw them outside and pass them in"
_READS_CLOCK = "reads the clock, which would stand still once compiled; pass the time in"


@functools.cache
def _standard_library() -> str:
    return sysconfig.get_paths()["stdlib"]


def is_library(module: Any) -> bool:
    """Whether the module of this name belongs to Python or to a well-known package."""
    package = str(module).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _PACKAGES
    # A user's own `statistics.py` is not the standard one.
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or file.startswith(_standard_library()) or "lib-dynload" in file


def is_users_function(value: Any) -> bool:
    if type(value) is not types.FunctionType:
        return False
    module = value.__globals__.get("__name__")
    is_generated = module == "types" and value.__code__.co_filename == "<string>"  # see below
    return is_generated or not is_library(module)


def is_users_class(kind: Any) -> bool:
    # Classes from `dataclasses.make_dataclass` claim to come from `types`.
    return isinstance(kind, type) and (
        not is_library(kind.__module__)
        or (hasattr(kind, "__dataclass_fields__") and kind.__module__ == "types")
    )


def is_users_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and not is_library(value.__name__)


def package_of(value: Any) -> str:
    """The top-level package of a function or class, or of an instance's class."""
    is_named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
    is_named = is_named or "cython_function" in type(value).__name__
    return str((value if is_named else type(value)).__module__).partition(".")[0]


def is_standard(value: Any) -> bool:
    """Whether the class of `value` is, or derives from, one of the standard library's."""
    return any(package_of(base) in sys.stdlib_module_names for base in type(value).__mro__[:-1])


def holds_data(value: Any) -> bool:
    """Whether a library's object has state that results may depend on, unlike a logger's."""
    kind = type(value)
    is_container = kind.__hash__ is None  # only what can change has no hash
    if package_of(value) in sys.stdlib_module_names:
        is_container |= hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    return not isinstance(value, type) and (is_container or package_of(value) in _HOLD_DATA)


def is_cached_function(value: Any) -> bool:
    return type(value) is type(_standard_library)


def proxied(proxy: Any) -> Any:
    """The object behind a `weakref.proxy`."""
    return proxy.__getattribute__.__self__


def is_namespace(value: Any) -> bool:
    """Whether a library's object is only a set of attributes."""
    return type(value).__name__ in ("SimpleNamespace", "Namespace", "_local")


def class_member(kind: type, name: str) -> Any:
    """What a class or its bases define under `name`, without running descriptors; else None."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def is_generator_of_random_numbers(value: Any) -> bool:
    homes = ("numpy.random", "_random", "scipy.stats._qmc")
    return any(str(base.__module__).startswith(homes) for base in type(value).__mro__)


def is_global_generator(value: Any) -> bool:
    homes = (("random", "_inst"), ("numpy.random.mtrand", "_rand"))
    return any(
        value is getattr(sys.modules.get(module), name, NotImplemented) for module, name in homes
    )


def is_stateful(value: Any) -> bool:
    """Whether using `value` changes it in a way that cannot be undone."""
    if isinstance(value, Iterator) and type(value) not in weakref.ProxyTypes:
        return not hasattr(value, "write")
    return is_generator_of_random_numbers(value)


def impurity(function: Any, args: Any = (), kwargs: Any = None) -> str | None:
    """Why this library call gives something new each time, if it does."""
    name = getattr(function, "__name__", "")
    owner = getattr(function, "__self__", None)
    module = str(getattr(function, "__module__", None) or "")
    given = [*args, *(kwargs or {}).values()]
    if f"{module}.{name}" in _CLOCKS or (f"{module}.{name}" in _DATES_BY_DEFAULT and not given):
        return _READS_CLOCK
    if name in _DATES and isinstance(owner, type):
        return _READS_CLOCK
    if function is np.datetime64 and given and str(given[0]) in _DATES:
        return _READS_CLOCK
    is_sample = name == "sample" and module.startswith("pandas")
    is_sparse_draw = name.startswith("rand") and module.startswith("scipy.sparse")
    is_sampler = isinstance(function, type) and module == "scipy.stats._qmc"
    if name in _RANDOM_CALLS or is_sample or is_sparse_draw or is_sampler:
        seeds = [(kwargs or {}).get(key) for key in ("random_state", "rng", "seed")]
        return DRAWS if all(seed is None for seed in seeds) else None
    if is_generator_of_random_numbers(owner):
        return DRAWS if is_global_generator(owner) else None
    if any(module == random or module.startswith(f"{random}.") for random in _RANDOM_MODULES):
        return None if name in _SEEDED and given and given[0] is not None else DRAWS
    return None


def refuse_impure(function: Any, args: Any = (), kwargs: Any = None) -> None:
    reason = impurity(function, args, kwargs)
    if reason:
        raise TraceError(f"{public_name(function)}() {reason}")


def is_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def is_our_function(value: Any) -> bool:
    module = value.__globals__.get("__name__", "") if isinstance(value, types.FunctionType) else ""
    return module.startswith("gradsmith.")
