"""How tensors, and lists of them, are written."""

# ruff: noqa: RUF001  (the signs of mathematics are meant)

import re
import subprocess
import sys

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.explain.mathematics import readable, tidy_formulas
from gradsmith.symbolic.ir.interpreter import evaluate
from gradsmith.symbolic.sympy_bridge.tidying import tidy
from tests.symbolic import matrix_models as models

A, B, C = (gs.tensor(name, (3, 3)) for name in "ABC")
u, v = (gs.tensor(name, (3,)) for name in "uv")
T = gs.tensor("T", (3, 3, 3))


def written(*tensors):
    formulas, definitions = tidy_formulas([x._node for x in tensors])
    where = [f"{name.text} = {formula.text}" for name, formula in definitions]
    return "; ".join([*[formula.text for formula in formulas], *where])


def gradients(model, count=1, sizes=None):
    tensors = models.tensors_for(model, sizes)
    return gs.gradients(model(*tensors), tensors[:count])


@pytest.mark.parametrize("sizes", [None, models.SIZES])
@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (models.logistic, "Xᵀ(σ(Xw) − y)"),
        (models.least_squares, "Xᵀ(Xw − y)"),
        (models.log_determinant, "XXᵀ − K⁻ᵀ"),
        (models.tanh_layer, "2 Xᵀ((tanh(Z) − Y) ⊙ tanh′(Z)); Z = XW + 𝟙 bᵀ"),
    ],
)
def test_gradients_read_as_in_a_textbook(model, expected, sizes):
    assert written(*gradients(model, sizes=sizes)) == expected


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (v @ A, "Aᵀv"),
        (np.outer(u, v), "uvᵀ"),
        (np.einsum("ij,kj->ki", A, B), "BAᵀ"),
        (np.einsum("ij,ij->", A, B), "tr(AᵀB)"),
        (np.einsum("ij,ji->", A, B), "tr(AB)"),
        (np.einsum("ij,ij->j", A, B), "diag(AᵀB)"),
        (np.einsum("ij,j->ij", A, v), "A diag(v)"),
        (np.einsum("ij,j->ji", A, v), "diag(v)Aᵀ"),
        (np.einsum("ij,ji->ij", A, B), "A ⊙ Bᵀ"),
        (np.einsum("ijk,k->ji", T, v), "[Σ_k T[i,j,k] v[k]]_ji"),
        (np.linalg.solve(A.T, v), "A⁻ᵀv"),
        (np.linalg.inv(A @ B) @ C, "(AB)⁻¹C"),
        (A @ (B * C), "A(B ⊙ C)"),
        (A * (B @ C), "A ⊙ (BC)"),
        (A - (B - C), "A − (B − C)"),
        (A**3, "A°³"),
        (A.sum(0), "Aᵀ 𝟙"),
        (np.triu(A), "triu(A)"),
        (gs.stop_gradient(u) * v, "u ⊙ v"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_notation(tensor, expected):
    assert written(tensor) == expected


@pytest.mark.parametrize("model", models.MODELS, ids=lambda model: model.__name__)
def test_what_is_shown_has_the_gradients_value_and_no_op_of_the_compilers(model):
    tensors, arrays = models.tensors_for(model, models.SIZES), models.arrays_for(model)
    (slope,) = gs.gradients(model(*tensors), tensors[0])
    given = {x._node: array for x, array in zip(tensors, arrays)}
    (value,) = evaluate(tidy(readable([slope._node])), given)
    np.testing.assert_allclose(value, models.differences(model, arrays, 0), rtol=1e-6, atol=1e-7)
    hidden = "contract|masked|gated|accumulate|identity|broadcast|boundary|pin|solve|share_of"
    assert not re.search(hidden, slope._repr_latex_())


def test_a_shared_term_takes_no_name_of_the_users():
    z = gs.tensor("z", (3,))
    assert written(np.sin(A @ z), np.cos(A @ z)) == "sin(u); cos(u); u = Az"


def test_a_notebook_shows_lists_and_tuples_of_tensors():
    script = r"""
import gradsmith as gs
from IPython.core.interactiveshell import InteractiveShell

shown = InteractiveShell.instance().display_formatter.formatters["text/latex"]
shown.enabled = True
x = gs.tensor("x")
for kind in (list, tuple):
    assert r"\frac{1}{x}" in shown(kind([1 / x, None]))
    assert shown(kind([1, x])) is None and shown(kind()) is None
"""
    subprocess.run([sys.executable, "-c", script], check=True)
