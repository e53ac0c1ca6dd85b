"""to_sympy on the gradients of matrix models, evaluated by SymPy against finite differences."""

import numpy as np
import pytest
import sympy as sp

import gradsmith as gs
from tests.symbolic import matrix_models as models


def evaluated(expression, model, arrays, sizes):
    given = dict(zip(models.names_of(model), arrays))
    named = expression.atoms(sp.Symbol) - expression.atoms(sp.Dummy)
    values = {x: sp.Integer(sizes[x.name]) for x in named if x.name in sizes}
    for x in expression.free_symbols - set(values):
        values[x] = sp.ImmutableMatrix(given[x.name]) if x.is_Matrix else sp.Float(given[x.name])
    found = expression.xreplace(values).doit()
    return np.array(found, float)


@pytest.mark.parametrize("model", models.MODELS, ids=lambda model: model.__name__)
def test_gradients_with_named_sizes(model):
    sizes = {"n": 2, "d": 1, "k": 1} if model is models.radial_kernel else models.SIZES
    tensors, arrays = models.tensors_for(model), models.arrays_for(model, sizes)
    for i, found in enumerate(gs.to_sympy(gs.gradients(model(*tensors), tensors[:2]))):
        assert isinstance(found, sp.MatrixExpr) == bool(tensors[i].ndim)
        expected = models.differences(model, arrays, i)
        value = evaluated(found, model, arrays, sizes).reshape(expected.shape)
        np.testing.assert_allclose(value, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    "model",
    [
        lambda y, K: np.sum(np.sin(gs.nn.softmax(K @ y))),
        lambda y, K: np.sum(np.cumsum(y) * np.maximum(y, K @ y)),
        lambda y, K: np.sum(np.where(np.tril(K) @ np.where(y > 0, y, 0.1 * y) > 0, y * y, y)),
        lambda y, K: np.sum(gs.nn.leaky_relu(K @ gs.nn.leaky_relu(K @ y))),
    ],
)
def test_ops_without_a_matrix_form_become_formulas_of_indices(model):
    tensors, arrays = models.tensors_for(model), models.arrays_for(model)
    (found,) = gs.to_sympy(gs.gradients(model(*tensors), tensors[0]))
    value = evaluated(found, model, arrays, models.SIZES)[:, 0]
    np.testing.assert_allclose(value, models.differences(model, arrays, 0), rtol=1e-6, atol=1e-8)


def test_a_long_array_of_scalars_is_written_out():
    assert gs.to_sympy(np.sin(gs.tensor("x") * np.arange(70.0)))[2] == sp.sin(2 * sp.Symbol("x"))


def gradient_of(model, sizes=None):
    tensors = models.tensors_for(model, sizes)
    return gs.to_sympy(gs.gradients(model(*tensors), tensors[0])[0])


@pytest.mark.parametrize("sizes", [None, models.SIZES, {"n": 5000, "d": 40}])
def test_least_squares_is_matrix_algebra_at_any_size(sizes):
    assert str(gradient_of(models.least_squares, sizes)) == "X.T*(X*w - y)"


def test_large_arrays_are_not_written_out():
    found = gradient_of(models.logistic, {"n": 5000, "d": 40})
    assert isinstance(found, sp.MatMul)
    assert isinstance(gradient_of(models.logistic, models.SIZES), sp.Matrix)


def test_a_graph_of_vectors_is_written_out_at_any_length():
    x = gs.tensor("x", (100,))
    entries = sp.MatrixSymbol("x", 100, 1).as_explicit().as_mutable()
    assert gs.to_sympy(np.sin(x)).tolist() == entries.applyfunc(sp.sin).tolist()


def test_a_transposed_solve_in_a_graph_that_is_written_out():
    model, sizes = models.gaussian_process, {"n": 2, "d": 1, "k": 1}
    arrays = models.arrays_for(model, sizes)
    value = evaluated(sp.ImmutableMatrix(gradient_of(model, sizes)), model, arrays, {})
    np.testing.assert_allclose(value, models.differences(model, arrays, 0), rtol=1e-6)


@pytest.mark.parametrize("model", [models.cross_entropy, models.softmax_regression])
def test_lambdify_reads_the_result_back(model):
    found, arrays = gradient_of(model), models.arrays_for(model)
    symbols = {x.name: x for x in found.free_symbols}
    value = gs.lambdify([symbols[x] for x in models.names_of(model)], found)(*arrays)
    expected = models.differences(model, arrays, 0)
    np.testing.assert_allclose(value.reshape(expected.shape), expected, rtol=1e-6)
