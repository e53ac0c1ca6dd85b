"""SciPy's LSODA on a Jacobian that is known by its entries, stored as a band where that pays.

`entries(t, y)` gives a Jacobian as (values, rows, columns), always with the same rows and columns.
"""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from gradsmith.symbolic.ir.types import Array, Function

# With no more states than this, LSODA's own differences cost about as much as an exact Jacobian.
FEW_STATES = 16


class Band:
    """An order of the states that keeps a Jacobian's entries near the diagonal."""

    def __init__(self, rows: Array, columns: Array, size: int) -> None:
        import scipy.sparse.csgraph

        self.order: Any = slice(None)
        self.places: Any = slice(None)  # the inverse of `order`
        width = np.abs(rows - columns).max(initial=0)
        if width > 4 and len(rows) < size * width:
            pattern = scipy.sparse.csr_matrix((np.ones(len(rows)), (rows, columns)), (size, size))
            order = scipy.sparse.csgraph.reverse_cuthill_mckee(pattern)
            places = np.argsort(order)
            if np.abs(places[rows] - places[columns]).max() < 0.75 * width:
                self.order, self.places = order, places
                rows, columns = places[rows], places[columns]
        lower, upper = int((rows - columns).max(initial=0)), int((columns - rows).max(initial=0))
        self.is_narrow = 2 * lower + upper < size
        self.widths = (lower, upper) if self.is_narrow else (None, None)
        self.shape = (lower + upper + 1 if self.is_narrow else size, size)
        self.spots = (rows - columns + upper if self.is_narrow else rows, columns)
        # One full row or column spoils any band, and then a sparse factorisation is quicker.
        self.is_wasteful = self.shape[0] * size > 100 * (len(rows) + size)

    def ordered(self, function: Function) -> Function:
        """A function from states to one value a state, for states in this order."""
        if isinstance(self.order, slice):
            return function
        return lambda t, y: function(t, y[self.places])[self.order]

    def matrix(self, entries: Function) -> Function:
        """The Jacobian as LSODA takes it."""

        def packed(t: float, y: Array) -> Array:
            result = np.zeros(self.shape)
            result[self.spots] = finite(entries(t, y[self.places])[0])
            return result

        return packed


def finite(values: Array) -> Array:
    """A Jacobian only steers Newton's method, which an infinite slope would bring to a halt."""
    return np.where(np.isfinite(values), values, 0)


def sparse_matrix(entries: Function) -> Function:
    """The Jacobian as Radau and BDF take it."""
    import scipy.sparse

    def matrix(t: float, y: Array) -> object:
        values, rows, columns = entries(t, y)
        result = scipy.sparse.csc_matrix((finite(values), (rows, columns)), (len(y), len(y)))
        return result if len(y) > 100 and 10 * len(values) < len(y) ** 2 else result.toarray()

    return matrix


def run_lsoda(
    rates: Function,
    entries: Function | None,
    band: Band | None,
    state: Array,
    times: Array,
    **options: Any,
) -> tuple[Array, dict[str, Any]]:
    """What `odeint` gives with `full_output`, but for its warning."""
    import scipy.integrate

    if band is not None and entries is not None:
        rates, state = band.ordered(rates), state[band.order]
        options.update(Dfun=band.matrix(entries), ml=band.widths[0], mu=band.widths[1])
        for name in ("rtol", "atol"):
            if np.ndim(options[name]):
                options[name] = options[name][band.order]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", scipy.integrate.ODEintWarning)
        values, report = scipy.integrate.odeint(
            rates, state, times, tfirst=True, full_output=True, **options
        )
    return (values if band is None else values[:, band.places]), report


def has_succeeded(report: dict[str, Any]) -> bool:
    return report["message"].startswith(("Integration successful", "Nothing was done"))
