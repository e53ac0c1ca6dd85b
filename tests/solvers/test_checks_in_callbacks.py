"""An `assert` in the function that a solver calls acts on every call, whatever is read."""

import numpy as np
import pytest
from scipy import integrate, optimize
from scipy.sparse import linalg

import gradsmith as gs


def scaled(x, k):
    assert np.all(k * (1 + 0 * x) > 0), f"bad rate {k}"
    return k * x


def operator(function):
    return linalg.LinearOperator((2, 2), function, function, dtype=float)


def rates(t, y, k):
    return -scaled(y, k)


def unread(solve):
    return lambda k: (solve(k), 1 / k)[1]


# Each is 1 / k.
SOLVES = {
    "matvec": lambda k: linalg.cg(operator(lambda x: scaled(x, k)), np.ones(2))[0][0],
    "preconditioner": lambda k: linalg.bicg(
        k * np.eye(2), np.ones(2), M=operator(lambda x: scaled(x, k))
    )[0][0],
    "integrand": lambda k: integrate.quad(lambda x: 2 * scaled(x, k) / k**2, 0, 1)[0],
    "inner integrand": lambda k: integrate.dblquad(
        lambda x, y: 2 * scaled(x, k) / k**2, 0, 1, 0, 1
    )[0],
    "residual": lambda k: gs.implicit(lambda x: scaled(x, k) - 1, 1 / k),
    "unread root": unread(lambda k: optimize.newton(lambda x: scaled(x, k) - 1, 1.0)),
    "unread ode": unread(lambda k: integrate.solve_ivp(rates, (0, 1), [1.0], args=(k,))),
}


@pytest.mark.parametrize("name", SOLVES)
def test_a_gradient_keeps_the_check(name):
    slope = gs.grad(SOLVES[name])
    assert slope(2.0) == pytest.approx(-0.25)
    with pytest.raises(AssertionError, match=r"bad rate -2\.0"):
        slope(-2.0)


def test_a_handler_catches_the_error_of_a_matvec():
    def forgiving(k):
        try:
            return SOLVES["matvec"](k)
        except AssertionError:
            return 3 * k

    assert [gs.grad(forgiving)(k) for k in (2.0, -2.0)] == [pytest.approx(-0.25), 3]
