"""Telling users' code, which is converted and watched, from libraries, which are called as is."""

from __future__ import annotations

import functools
import sys
import sysconfig
import types
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeGuard

import numpy as np

from gradsmith.symbolic.errors import TraceError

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
_TIMERS = ("time", "perf_counter", "monotonic", "process_time", "thread_time", "clock_gettime")
_CLOCKS = {f"time.{timer}{unit}" for timer in _TIMERS for unit in ("", "_ns")}
_CLOCKS |= {"timeit.timeit", "timeit.repeat", "posix.times"}
_DATES = frozenset({"now", "today", "utcnow"})
_DATES_BY_DEFAULT = frozenset({"time.gmtime", "time.localtime", "time.ctime", "time.asctime"})
_RANDOM_MODULES = ("numpy.random", "random", "_random", "secrets", "uuid")
_SEEDED = frozenset({
    "default_rng", "RandomState", "Generator", "Random", "SeedSequence", "PCG64", "PCG64DXSM",
    "MT19937", "Philox", "SFC64",
})  # fmt: skip
_SEEDS = ("seed", "entropy", "key", "bit_generator", "x")
_RANDOM_CALLS = frozenset({"rvs", "urandom", "getrandom"})
_DRAW_BY_NAME = ("scipy.sparse", "numpy.matlib", "mpmath", "sympy", "torch")  # as rand...

_DRAWS = (
    "draws random numbers, which would repeat once compiled; draw them outside and pass them in"
)
_READS_CLOCK = "reads the clock, which would stand still once compiled; pass the time in"


@functools.cache
def _standard_library() -> str:
    return sysconfig.get_paths()["stdlib"]


def is_library(module: object) -> bool:
    """Whether the module of this name belongs to Python or to a well-known package."""
    package = str(module).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _PACKAGES
    # A user's own `statistics.py` is not the standard one.
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or file.startswith(_standard_library()) or "lib-dynload" in file


def is_users_function(value: object) -> TypeGuard[types.FunctionType]:
    if type(value) is not types.FunctionType:
        return False
    module = value.__globals__.get("__name__")
    is_generated = module == "types" and value.__code__.co_filename == "<string>"  # see below
    return is_generated or not is_library(module)


def is_users_class(kind: object) -> TypeGuard[type]:
    # Classes from `dataclasses.make_dataclass` claim to come from `types`.
    return isinstance(kind, type) and (
        not is_library(kind.__module__)
        or (hasattr(kind, "__dataclass_fields__") and kind.__module__ == "types")
    )


def is_users_module(value: object) -> bool:
    return isinstance(value, types.ModuleType) and not is_library(value.__name__)


def package_of(value: object) -> str:
    """The top-level package of a function or class, or of an instance's class."""
    is_named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
    is_named = is_named or "cython_function" in type(value).__name__
    return str((value if is_named else type(value)).__module__).partition(".")[0]


def is_standard(value: object) -> bool:
    """Whether the class of `value` is, or derives from, one of the standard library's."""
    return any(package_of(base) in sys.stdlib_module_names for base in type(value).__mro__[:-1])


def holds_data(value: object) -> bool:
    """Whether a library's object has state that results may depend on, unlike a logger's."""
    kind = type(value)
    is_container = kind.__hash__ is None  # only what can change has no hash
    if package_of(value) in sys.stdlib_module_names:
        is_container |= hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    return not isinstance(value, type) and (is_container or package_of(value) in _HOLD_DATA)


def is_cached_function(value: object) -> TypeGuard[functools._lru_cache_wrapper[object]]:
    return type(value) is type(_standard_library)


def is_namespace(value: object) -> bool:
    """Whether a library's object is only a set of attributes."""
    return type(value).__name__ in ("SimpleNamespace", "Namespace", "_local")


def is_random_generator(value: object) -> bool:
    homes = ("numpy.random", "_random", "scipy.stats._qmc")
    return any(str(base.__module__).startswith(homes) for base in type(value).__mro__)


def is_global_generator(value: object) -> bool:
    homes = (("random", "_inst"), ("numpy.random.mtrand", "_rand"))
    return any(
        value is getattr(sys.modules.get(module), name, NotImplemented) for module, name in homes
    )


def is_stateful(value: object) -> bool:
    """Whether using `value` changes it in a way that cannot be undone."""
    if isinstance(value, Iterator) and type(value) not in weakref.ProxyTypes:
        return not hasattr(value, "write")
    return is_random_generator(value)


def impurity(
    function: object, args: Sequence[object] = (), kwargs: Mapping[str, object] = {}
) -> str | None:
    """Why this library call gives something new each time, if it does."""
    name = getattr(function, "__name__", "")
    owner = getattr(function, "__self__", None)
    module = str(getattr(function, "__module__", None) or "")
    given = [*args, *kwargs.values()]
    if f"{module}.{name}" in _CLOCKS or (f"{module}.{name}" in _DATES_BY_DEFAULT and not given):
        return _READS_CLOCK
    if name in _DATES and isinstance(owner, type):
        return _READS_CLOCK
    makes_date = function is np.datetime64 or name in ("Timestamp", "to_datetime")
    if makes_date and given and isinstance(given[0], str) and given[0] in _DATES:
        return _READS_CLOCK
    is_sample = name == "sample" and module.startswith("pandas")
    is_named_draw = name.startswith("rand") and module.startswith(_DRAW_BY_NAME)
    is_sampler = isinstance(function, type) and module == "scipy.stats._qmc"
    if name in _RANDOM_CALLS or is_sample or is_named_draw or is_sampler:
        seeds = [kwargs.get(key) for key in ("random_state", "rng", "seed")]
        return _DRAWS if all(seed is None for seed in seeds) else None
    if is_random_generator(owner):
        return _DRAWS if is_global_generator(owner) else None
    if any(module == random or module.startswith(f"{random}.") for random in _RANDOM_MODULES):
        seed = args[0] if args else next((kwargs[key] for key in _SEEDS if key in kwargs), None)
        return None if name in _SEEDED and seed is not None else _DRAWS
    return None


def stateful_use(value: object, label: str) -> TraceError:
    if is_random_generator(value):
        return TraceError(f"the function {_DRAWS} (it uses {label})")
    return TraceError(
        f"the function advances {label}, an iterator from outside it, which a compiled function "
        "would do only once; take the next item outside and pass it in"
    )


def is_sparse(value: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def is_logger(value: object) -> bool:
    logging = sys.modules.get("logging")
    return logging is not None and isinstance(value, logging.Logger)


def is_our_function(value: object) -> bool:
    module = value.__globals__.get("__name__", "") if isinstance(value, types.FunctionType) else ""
    return module.startswith("gradsmith.")


def is_read_by_attribute(value: object) -> bool:
    return is_namespace(value) or is_users_class(type(value))
