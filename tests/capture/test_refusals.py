"""A refusal names the call as it was written, says why, and shows the user's lines alone."""

import hashlib
import math
import re
import struct
import sys
import traceback
import types

import numpy as np
import pytest
import scipy.sparse.linalg
import scipy.spatial.transform
import scipy.special

import gradsmith as gs

X = np.array([0.5, 1.5, 2.5])
SPARSE = scipy.sparse.csc_array(2 * np.eye(3))
LU = scipy.sparse.linalg.splu(SPARSE)
CALLS = {
    "scipy.special.spence": lambda x: scipy.special.spence(x),
    "scipy.special.agm.outer": lambda x: scipy.special.agm.outer(x, x),
    "scipy.linalg.lapack.dgesv": lambda x: scipy.linalg.lapack.dgesv(np.eye(3), x),
    "scipy.sparse.linalg.inv": lambda x: scipy.sparse.linalg.inv(SPARSE * x[0]) @ x,
    "scipy.sparse.linalg.lsqr": lambda x: scipy.sparse.linalg.lsqr(SPARSE, x)[0],
    "scipy.spatial.transform.Rotation.reduce": (
        lambda x: scipy.spatial.transform.Rotation.from_rotvec(x).reduce()
    ),
    "math.frexp": lambda x: math.frexp(x[0])[0],
    "hashlib.md5": lambda x: hashlib.md5(x),
    "struct.pack": lambda x: struct.pack("d", x[0]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_refused_by_its_public_name(name):
    named = f"^{re.escape(name)} is not supported|reached from {re.escape(name)} "
    with pytest.raises(gs.TraceError, match=named):
        gs.grad(lambda x: np.sum(np.abs(CALLS[name](x))))(X)


def test_a_refusal_from_inside_a_library_names_nothing_private():
    with pytest.raises(gs.TraceError, match=r"reached from scipy\.special\.ellip_harm ") as caught:
        gs.grad(lambda x: np.sum(scipy.special.ellip_harm(5, 8, 1, 1, x)))(X)
    assert not re.search(r"\b_", caught.value.message)
    assert type(caught.value) is gs.TraceError


def test_a_refusal_from_inside_another_package_names_the_call_into_it(monkeypatch):
    package = types.ModuleType("wavelets")
    monkeypatch.setitem(sys.modules, "wavelets", package)
    exec("from scipy.special import spence\ndef transform(x): return spence(x)", vars(package))
    with pytest.raises(gs.TraceError, match=r"spence .* reached from wavelets\.transform "):
        gs.grad(lambda x: package.transform(x))(1.0)


def test_the_frames_of_a_cython_function_are_not_taken_for_a_callback():
    curves = pytest.importorskip("fontTools.misc.bezierTools")  # Matplotlib brings it
    if not curves.COMPILED:
        pytest.skip("this build of fontTools is plain Python")

    def length(x):
        return curves.calcQuadraticArcLengthC(0.0, 1j, x)

    with pytest.raises(gs.TraceError, match="calcQuadraticArcLengthC is not supported"):
        gs.grad(length)(1.0)
    slope = gs.grad(lambda x: x * length(gs.stop_gradient(x)))
    assert [slope(1.0), slope(2.0)] == [length(1.0), length(2.0)]


def test_a_symbolic_call_is_refused_by_its_public_name():
    with pytest.raises(gs.TraceError, match=r"^scipy\.special\.spence is not supported"):
        scipy.special.spence(gs.tensor("x"))


def test_a_compiled_routine_takes_arrays_made_while_tracing():
    slope = gs.grad(lambda x: x @ LU.solve(np.arange(3.0)))
    np.testing.assert_array_equal(slope(X), [0, 0.5, 1])


@pytest.mark.parametrize("kind", ["csr_array", "csc_array", "csr_matrix", "csc_matrix"])
def test_a_traced_sparse_matrix_is_still_sparse(kind):
    def answers(a):
        sparse = scipy.sparse
        return np.array([
            sparse.issparse(a), sparse.issparse(a + a), sparse.isspmatrix(a),
            sparse.isspmatrix_csr(a), isinstance(a, sparse.sparray),
            isinstance(a.T, sparse.csc_array | sparse.csc_matrix), type(a) is sparse.csr_array,
        ])  # fmt: skip

    matrix = getattr(scipy.sparse, kind)(np.eye(3))
    np.testing.assert_array_equal(gs.jit(answers)(matrix), answers(matrix))
    np.testing.assert_array_equal(gs.jit(lambda: answers(matrix))(), answers(matrix))


def test_errors_that_plain_values_cause_too_stay_as_they_are():
    def total(x):
        try:
            return x / len(x)
        except TypeError:
            return 2 * x

    assert gs.grad(total)(1.0) == 2
    with pytest.raises(ValueError, match="incompatible size"):
        gs.jit(lambda x: x @ LU.solve(np.ones(2)))(X)
    with pytest.raises(TypeError, match="sum"):
        gs.jit(lambda x: sum(x, 1, 2))(X)


def without_source(body):
    namespace = {"np": np, "math": math, "scipy": scipy}
    exec(f"def model(x):\n    {body}", namespace)
    return namespace["model"]


@pytest.mark.parametrize(
    "body",
    [
        "return math.sin(x)",
        "return np.array([x, x]).sum()",
        "y = np.zeros(2); y[0] = x; return y.sum()",
    ],
)
def test_missing_source_is_named_as_the_cause(body):
    model = without_source(body)
    with pytest.raises(gs.TraceError) as caught:
        gs.grad(lambda x: gs.grad(model)(x))(1.0)
    assert str(caught.value).count("source of model was not found") == 1


def test_a_branch_without_source_is_followed():
    slope = gs.grad(without_source("return x**2 if x > 0 else -x"))
    assert [slope(x) for x in (2.0, -1.0, 3.0)] == [4.0, -1.0, 6.0]


def test_missing_source_is_not_blamed_for_an_unsupported_call():
    with pytest.raises(gs.TraceError, match="spence") as caught:
        gs.jit(without_source("return scipy.special.spence(x)"))(1.0)
    assert "source" not in caught.value.message


def refused(x):
    for _ in range(20):
        if x > 0:
            x = scipy.special.spence(x).real
    return x


def files_in(error):
    return set(re.findall(r'File "(.*?)"', "".join(traceback.format_exception(error))))


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: gs.grad(refused)(1.0),
        lambda: gs.hessian(refused).lower(1.0),
        lambda: gs.vjp(refused, 1.0),
        lambda: gs.jvp(refused, (1.0,), (1.0,)),
        lambda: gs.check_grads(refused, (1.0,)),
        lambda: gs.jit(lambda x: x + np.ones(2))(X),
        lambda: gs.function([], gs.tensor("x")),
    ],
)
def test_a_refusal_shows_no_frame_of_ours(attempt):
    with pytest.raises(gs.GradsmithError) as caught:
        attempt()
    assert files_in(caught.value) == {__file__}


def test_a_refusal_keeps_the_users_lines():
    with pytest.raises(gs.TraceError) as caught:
        gs.grad(refused)(1.0)
    assert "spence(x)" in traceback.extract_tb(caught.tb)[-1].line


def test_developers_can_see_every_frame(monkeypatch):
    monkeypatch.setenv("GRADSMITH_TRACEBACK", "full")
    with pytest.raises(gs.TraceError) as caught:
        gs.grad(refused)(1.0)
    assert any(file.endswith("compiled.py") for file in files_in(caught.value))
