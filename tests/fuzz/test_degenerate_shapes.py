"""Random programs over empty and tiny arrays give NumPy's values, gradients and errors.

No refusal counts as a pass: the programs use only what the docs say is supported.
"""

import linecache
import re
import runpy
import traceback
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradsmith as gs
from tests.fuzz.shape_programs import ERRORS, random_program

STEP = 1e-30
OUT_OF_BOUNDS = re.compile(r"out of bounds for axis (\d+)")
SUBSCRIPT = re.compile(r"(\w+)\[(.*)\]$|np\.add\.at\((\w+), np\.s_\[(.*?)\], (?:0\.25|np\.)")


def complex_step_gradients(f, x, y, k):
    gradients = np.zeros(x.shape), np.zeros(y.shape)
    for position, gradient in enumerate(gradients):
        for element in np.ndindex(gradient.shape):
            arrays = [x.astype(complex), y.astype(complex)]
            arrays[position][element] += 1j * STEP
            gradient[element] = np.imag(f(*arrays, k)) / STEP
    return gradients


def is_from_an_empty_selection(error):
    """Whether NumPy found a position out of bounds in a key that selects no element anyway."""
    inner = error.__traceback__.tb_next
    place = traceback.extract_tb(inner)[0]
    code = linecache.getline(place.filename, place.lineno)[place.colno : place.end_colno]
    if not (OUT_OF_BOUNDS.search(str(error)) and (subscript := SUBSCRIPT.match(code))):
        return False
    name, key = filter(None, subscript.groups())
    names = {"np": np, **inner.tb_frame.f_locals}
    shape, key = list(names[name].shape), eval(f"np.s_[{key}]", names)
    for _ in range(len(shape) + 1):
        try:
            return np.empty(shape)[key].size == 0
        except IndexError as miss:
            if axis := OUT_OF_BOUNDS.search(str(miss)):
                shape[int(axis[1])] = 20  # more than any position
    return False


def check_program(seed, backend, folder):
    program = random_program(seed)
    print(program.source)
    path = folder / f"program_{seed}.py"
    path.write_text(program.source)
    f = runpy.run_path(str(path))["f"]
    with_value = seed % 3 > 0  # without it, more of the program is dead
    compiled = (gs.value_and_grad if with_value else gs.grad)(f, argnums=(0, 1), backend=backend)
    for call in program.calls:
        print(call)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Out of bound index found", DeprecationWarning)
                expected = f(*call)
        except DeprecationWarning:
            continue  # older NumPy only warns of a bad position if the selection is empty
        except ERRORS as error:
            if backend == "native" and is_from_an_empty_selection(error):
                continue  # a kernel checks a position only where it reads or writes an element
            if not with_value and "_like(" in program.source and OUT_OF_BOUNDS.search(str(error)):
                continue  # no gradient needs to read an array of constants
            with pytest.raises(program.errors(call)):
                compiled(*call)
            continue
        gradients = compiled(*call)
        if with_value:
            value, gradients = gradients
            assert_allclose(value, expected, rtol=1e-9, atol=1e-11)
        for found, wanted in zip(gradients, complex_step_gradients(f, *call), strict=True):
            assert_allclose(found, wanted, rtol=1e-8, atol=1e-10, strict=True)


@pytest.mark.seeds(quick=60, long=2000)
def test_numpy_back_end(seed, tmp_path):
    check_program(seed, "numpy", tmp_path)


@pytest.mark.native
@pytest.mark.seeds(quick=3, long=250)
def test_native_back_end(seed, tmp_path):
    check_program(seed, "native", tmp_path)
