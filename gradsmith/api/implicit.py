"""Derivatives for the result of a solver that the user wrote."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradsmith.capture.tracing import Function, is_float, is_tracing, like
from gradsmith.symbolic.errors import ShapeError
from gradsmith.symbolic.tracer.tensor import Tensor, as_tensor
from gradsmith.symbolic.trees import Tree, flatten_tree, leaves_like

_UNSOLVED = (
    "is not a root of the residual, so its derivative is wrong; iterate further, and check that "
    "the residual is 0 at the solution: for a fixed point of f it is f(x) - x"
)


def implicit(residual: Function, solution: Tree) -> Any:
    """`solution`, however it was found, with the derivatives of a root of `residual`.

    Derivatives go to all that `residual` closes over, and none goes through the search.

    Parameters
    ----------
    residual : callable
        A function of one argument like `solution`. It returns as many numbers as that holds.
    solution : array, number, or a nest of them

    Warns
    -----
    AccuracyWarning
        When a derivative is computed, if `solution` is no root or the Jacobian is singular.

    Examples
    --------
    >>> def square_root(a, low=0.0, width=8.0):
    ...     for _ in range(50):
    ...         width /= 2
    ...         low = np.where((low + width) ** 2 < a, low + width, low)
    ...     return gs.implicit(lambda x: x * x - a, low)
    >>> round(gs.grad(square_root)(4.0), 9)
    np.float64(0.25)
    """
    if not callable(residual):
        raise TypeError("implicit takes the residual first, as a function, and then the solution")
    if not is_tracing(solution):
        return solution
    from gradsmith.solvers.callbacks import Callback, call_user
    from gradsmith.solvers.implicit import Wording, root_of
    from gradsmith.solvers.real_vectors import flattened, unflattened

    leaves, structure = flatten_tree(solution)
    if not leaves or not all(map(is_float, leaves)):
        raise TypeError("the solution must be a float or an array of floats, or a nest of those")
    parts = list(map(as_tensor, leaves))

    def nested(x: Tensor) -> Tree:
        pieces = unflattened(x, [part._type for part in parts]) if parts[1:] else [x]
        return structure.build(like(old, new._node) for old, new in zip(parts, pieces, strict=True))

    def flat_residual(x: Tensor) -> Tensor:
        found = call_user(residual, nested(x))
        equations = leaves_like(structure, found) or flatten_tree(found)[0]
        if not equations or any(equation is None for equation in equations):
            raise ShapeError("the residual must return one number for each of the unknowns")
        tensors = list(map(as_tensor, equations))
        if parts[1:]:
            return flattened(tensors)
        return np.concatenate([x.ravel() for x in tensors]) if tensors[1:] else tensors[0]

    unknowns = flattened(parts) if parts[1:] else parts[0]
    # The digits of the least precise part that must be right, and a floor for roots near 0.
    eps = max(np.finfo(x.dtype).eps for x in parts)
    tolerance = eps**0.25 * np.max(np.abs(unknowns), initial=0) + 64 * eps**0.5
    wording = Wording("Jacobian", "the solution given to gs.implicit", _UNSOLVED, must_solve=False)
    traced = Callback.traced(flat_residual, unknowns._type)
    if traced.checks:  # no solver calls the residual, but the derivative relies on it here
        flat_residual(unknowns.copy())
    return nested(root_of(traced, unknowns, tolerance, wording))
