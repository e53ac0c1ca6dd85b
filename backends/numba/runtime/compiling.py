"""Compiling kernels with Numba, and keeping the machine code on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pathlib
import pickle
import sys
import tempfile
import types
from typing import Any

import numba

CACHE_BYTES = 200_000_000


def kernel(signature: str, *, nogil: bool = True) -> Any:
    """Compile a function for these argument types, or load it from the cache.

    The result does not check its arguments, and no array that it writes may overlap another. The
    functions that it calls are compiled into it. `nogil` releases the interpreter's lock.
    """

    def decorate(function: Any) -> Any:
        target = numba.core.registry.cpu_target.target_context
        with numba.core.compiler_lock.global_compiler_lock:
            machine = (sys.version, numba.__version__, target.codegen().magic_tuple())
            parts = (signature, nogil, machine, fingerprint(function), fingerprint(kernel))
            key = hashlib.sha256(repr(parts).encode()).hexdigest()
            folder = cache_folder()
            stored = folder and read_cached(folder / f"{key}.kernel")
            if stored:
                numba.core.runtime.rtsys.initialize(target)
                return numba.core.compiler.CompileResult._rebuild(target, *stored).entry_point
            result = compile_kernel(for_numba(function, key), signature, nogil)
            if folder:
                write_cached(folder / f"{key}.kernel", result._reduce())
            return result.entry_point

    return decorate


def compile_kernel(function: Any, signature: str, nogil: bool) -> Any:
    flags = numba.core.compiler.Flags()
    flags.noalias = flags.no_cfunc_wrapper = True
    flags.release_gil, flags.error_model = nogil, "numpy"
    target = numba.core.registry.cpu_target
    arguments = numba.core.sigutils.normalize_signature(f"({signature})")[0]
    contexts = target.typing_context, target.target_context
    library = target.target_context.codegen().create_library(function.__qualname__)
    library.enable_object_caching()
    return numba.core.compiler.compile_extra(
        *contexts, function, arguments, None, flags, {}, library
    )


def for_numba(function: Any, key: str) -> Any:
    """A copy of `function` that calls compiled forms of the plain functions that it names."""
    names = {"__name__": "numba", "__builtins__": function.__builtins__}
    for name in function.__globals__.keys() & set(function.__code__.co_names):
        value = function.__globals__[name]
        names[name] = jitted(value) if isinstance(value, types.FunctionType) else value
    result = types.FunctionType(function.__code__, names)
    result.__qualname__ += f"_{key[:24]}"  # all machine code in a process shares one namespace
    return result


def jitted(function: Any) -> Any:
    if not hasattr(function, "compiled"):
        if function.__code__.co_varnames[:1] == ("typing",):
            function.compiled = numba.extending.intrinsic(prefer_literal=True)(function)
        else:
            key = hashlib.sha256(repr(fingerprint(function)).encode()).hexdigest()
            options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
            jit = numba.njit(forceinline=True, error_model="numpy", **options)
            function.compiled = jit(for_numba(function, key))
    return function.compiled


def fingerprint(function: Any) -> list[Any]:
    """The code of a function and of all that it names, whatever file or line that stands in."""
    parts: list[Any] = []
    pending, seen = [function.__code__], set()
    for code in pending:
        inner = [value for value in code.co_consts if isinstance(value, types.CodeType)]
        constants = [value for value in code.co_consts if value not in inner]
        parts.append((code.co_code, code.co_names, code.co_varnames, constants))
        pending += inner
        for name in code.co_names:
            value = function.__globals__.get(name)
            if isinstance(value, types.FunctionType) and value not in seen:
                seen.add(value)
                pending.append(value.__code__)
            elif isinstance(value, tuple | float | int):
                parts.append(value)
    return parts


def cache_folder() -> Any:
    """The folder for compiled kernels; None if it cannot be made, or others could write to it."""
    try:
        root = os.environ.get("GRADSMITH_CACHE_DIR") or pathlib.Path(
            os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache", "gradsmith"
        )
        folder = pathlib.Path(root, "kernels")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return folder if is_private(folder.stat()) else None
    except (OSError, RuntimeError):
        return None


def is_private(status: Any) -> bool:
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def read_cached(path: Any) -> Any:
    """What `write_cached` stored; None if the file is missing, damaged or someone else's."""
    try:
        with open(path, "rb") as file:
            digest, content = file.read(32), file.read()
            if not is_private(os.fstat(file.fileno())):
                return None
    except OSError:
        return None
    if digest != hashlib.sha256(path.name.encode() + content).digest():
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return pickle.loads(content)


def write_cached(path: Any, value: Any) -> None:
    """Store a whole file or none, then drop the least recently used ones beyond the limit."""
    content = numba.core.serialize.dumps(value)
    with contextlib.suppress(OSError):  # a full disk, or another process tidying up
        handle, temporary = tempfile.mkstemp(".kernel", dir=path.parent)
        with open(handle, "wb") as file:
            file.write(hashlib.sha256(path.name.encode() + content).digest() + content)
        os.replace(temporary, path)
        files = [(file.stat(), file) for file in path.parent.glob("*.kernel")]
        total = 0
        for status, old in sorted(files, key=lambda pair: -pair[0].st_mtime):
            total += status.st_size
            if total > CACHE_BYTES:
                old.unlink()
