"""Random programs over empty and tiny arrays give NumPy's values, gradients and errors.

No refusal counts as a pass: the programs use only what the docs say is supported.
"""

import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from shape_programs import ERRORS, random_program

import gradsmith as gs

STEP = 1e-30


def complex_step_gradients(f, x, y, k):
    gradients = np.zeros(x.shape), np.zeros(y.shape)
    for position, gradient in enumerate(gradients):
        for element in np.ndindex(gradient.shape):
            arrays = [x.astype(complex), y.astype(complex)]
            arrays[position][element] += 1j * STEP
            gradient[element] = np.imag(f(*arrays, k)) / STEP
    return gradients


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
            expected = f(*call)
        except ERRORS:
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


@pytest.mark.numba
@pytest.mark.seeds(quick=3, long=250)
def test_native_back_end(seed, tmp_path):
    check_program(seed, "numba", tmp_path)
