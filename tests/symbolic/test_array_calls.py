"""NumPy's array functions, against NumPy itself and against finite differences."""

import itertools
import math
import re
import runpy

import numpy as np
import pytest

import gradsmith as gs
from tests.symbolic.array_calls import CALLS

RNG = np.random.default_rng(5)
SHAPES = {"x": (3, 4), "y": (3, 4), "c": (2, 3, 4), "m": (3, 3), "u": (4,), "v": (7,)}
FLOATS = {name: RNG.normal(size=shape) for name, shape in SHAPES.items()} | {"s": np.float64(0.37)}
OTHERS = {
    "h": FLOATS["x"].astype(np.float32),
    "k": np.array([2, 0, 2, 1]),
    "holes": np.where(np.eye(3, 4, 1), np.nan, 0),
}

LATER_ADDITIONS = ("cumulative_sum", "unstack", "matvec")  # not in NumPy 2.0


def rows_of(table):
    return [row.strip() for row in table.strip().splitlines()]


def is_in_this_numpy(row):
    """Whether NumPy is new enough to give the row's expected values."""
    return all(hasattr(np, name) for name in LATER_ADDITIONS if f"np.{name}(" in row)


def source_of(number, row):
    """A function for one row. It ends by writing into its arrays, which shows in any view."""
    *statements, expression = row.split("; ")
    used = [name for name in SHAPES if re.search(rf"\b{name}\b", row)]
    lines = [
        f"def row_{number}({', '.join(FLOATS | OTHERS)}):",
        "gaps = x + holes",
        *[f"{name} = {name} * 1" for name in used],
        *statements,
        f"result = {expression}",
        *[f"{name} += 1" for name in used],
        "return result",
    ]
    return "\n    ".join(lines) + "\n"


PROGRAM = """
def leaves(tree):
    if isinstance(tree, (list, tuple)):
        return [leaf for item in tree for leaf in leaves(item)]
    return [tree]

def weighted(floats, others):
    results = [leaves(row(**floats, **others)) for row in ROWS]
    total = 0.0
    for number, result in enumerate(leaves(results)):
        if np.result_type(result) in (np.float64, np.complex128):
            flat = np.ravel(result)
            total = total + np.sum(np.real(flat * (1 + 0.5j) if flat.dtype == complex else flat)
                                   * np.cos(number + np.cumsum(np.ones_like(flat, int))))
    return total, results
"""


def check(rows, folder):
    """One compilation gives every row's value, and the gradient of a weighted sum of them."""
    path = folder / f"rows_{len(list(folder.iterdir()))}.py"
    functions = [source_of(number, row) for number, row in enumerate(rows)]
    names = ", ".join(f"row_{number}" for number in range(len(rows)))
    path.write_text(
        "\n".join(
            ["import numpy as np, scipy.integrate", *functions, f"ROWS = ({names},)", PROGRAM]
        )
    )
    weighted = runpy.run_path(str(path))["weighted"]

    (_, results), gradient = gs.value_and_grad(weighted, has_aux=True)(FLOATS, OTHERS)
    for row, got, expected in zip(rows, results, weighted(FLOATS, OTHERS)[1], strict=True):
        for number, (a, b) in enumerate(zip(got, expected, strict=True)):
            rtol = 1e-5 if np.result_type(b) == np.float32 else 1e-10
            message = f"result {number} of: {row}"
            np.testing.assert_allclose(a, b, rtol, rtol / 100, strict=True, err_msg=message)

    for name, value in FLOATS.items():
        step = np.random.default_rng(0).normal(size=value.shape) * 1e-6
        up, down = (weighted(FLOATS | {name: value + d}, OTHERS)[0] for d in (step, -step))
        predicted = np.sum(gradient[name] * step)
        np.testing.assert_allclose(predicted, (up - down) / 2, 1e-6, 1e-12, err_msg=name)


@pytest.mark.parametrize("family", CALLS)
def test_values_dtypes_aliasing_and_gradients(family, tmp_path):
    rows = list(filter(is_in_this_numpy, rows_of(CALLS[family])))
    try:
        check(rows, tmp_path)
    except Exception as error:
        for row in rows:  # say which rows are at fault
            try:
                check([row], tmp_path)
            except Exception as own:
                error.add_note(f"\nROW {row}\n{type(own).__name__}: {own}")
        raise


def test_every_overload_has_a_row():
    import gradsmith.symbolic.scipy_api  # noqa: F401
    from gradsmith.symbolic.numpy_api import registration
    from gradsmith.symbolic.tracer import registry

    def is_array_function(function):
        """Whether it comes from one of the modules that are built on `registration`."""
        module = getattr(function, "__globals__", {})
        if module.get("__name__", "").endswith("elementwise_functions"):
            return False  # test_ufuncs.py has those
        names = module.values()
        return any(x is registration.computes or x is registration.may_alias for x in names)

    patterns = [
        *[
            (re.escape(name.replace("numpy.", "np.")) + r"\b", f)
            for name, f in registry.OVERLOADS.items()
            if name not in ("numpy.trapz", "numpy.row_stack")  # NumPy is removing them
        ],
        *[(rf"(?<!np)\.{name}\(", f) for name, f in registry.METHODS.items()],
        *[(rf"\.{name}\b", f) for name, f in registry.PROPERTIES.items()],
        *[(rf"np\.\w+\.{name}\(", f) for name, f in registry.UFUNC_METHODS.items()],
    ]
    patterns = [pattern for pattern, function in patterns if is_array_function(function)]
    assert len(patterns) > 200
    assert [p for p in patterns if not re.search(p, "".join(CALLS.values()))] == []


def test_a_reshape_is_a_view_just_where_numpys_is():
    from gradsmith.symbolic.tracer.views import ReshapeView

    block = np.arange(48).reshape(2, 4, 6)
    parts = [
        block[:, ::2],
        block[:, :, :3],
        block[::-1, 1:3],
        block[:1, ::-1, ::-1],
        block[:, :1, ::2],
    ]
    for part, axes in itertools.product(parts, itertools.permutations(range(3))):
        base = part.transpose(axes)
        for shape in itertools.product([1, 2, 3, 4, 6, 12, 24], repeat=3):
            if math.prod(shape) != base.size:
                continue
            if np.shares_memory(base.reshape(shape), base):
                np.testing.assert_array_equal(ReshapeView(shape).lay_out(base), base.reshape(shape))
            else:
                with pytest.raises(ValueError, match="copy"):
                    ReshapeView(shape).lay_out(base)
