"""Finding the functions that kernels call."""

from __future__ import annotations

import ctypes
import importlib
import re


def external_address(symbol: str) -> int:
    """The address of a function of Python's, or of one on floats that Cython exports; else 0."""
    if symbol.startswith("Py"):
        return ctypes.cast(ctypes.pythonapi[symbol], ctypes.c_void_p).value or 0
    home, _, name = symbol.rpartition(".")
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    for key, capsule in importlib.import_module(home).__pyx_capi__.items():
        if re.fullmatch(rf"(__pyx_fuse_[\d_]+)?{name}", key):
            signature = name_of(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
            is_routine = home.startswith("scipy.linalg")
            if is_routine or re.fullmatch(
                rb"double \((double, )+int __pyx_skip_dispatch\)", signature
            ):
                return pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    return 0
