"""What ops declare of themselves is true of their kernels."""

import numpy as np
import pytest

import gradsmith.rewrite.rules  # noqa: F401  (imports every op)
from gradsmith.backends.common.source_copying import definition_of
from gradsmith.backends.numpy.builder import HANDLERS
from gradsmith.symbolic.ir.op import BUILT_IN_OPS, Moves
from gradsmith.symbolic.ops.contraction import UNMASKED, Subscripts
from gradsmith.symbolic.ops.indexing import Span
from gradsmith.symbolic.ops.reductions import Reduction

SQUARE = (3, 3)
ROWS = (Span(1, 2), Span(0, 3))
# The operands' shapes and the attributes, where those are not one square matrix and none.
CALLS = {
    **dict.fromkeys(["add", "accumulate", "subtract", "multiply"], ([SQUARE] * 2, {})),
    **dict.fromkeys(["divide", "masked_divide"], ([SQUARE] * 2, {})),
    **dict.fromkeys(["masked_multiply", "correlate"], ([SQUARE] * 2, {"masks": (True, False)})),
    **dict.fromkeys(["fft", "ifft", "rfft", "irfft", "cumsum"], ([SQUARE], {"axis": 1})),
    **dict.fromkeys(["assign_out_", "add_at"], ([SQUARE, (2, 3)], {"key": ROWS})),
    **dict.fromkeys(["index", "pick"], ([SQUARE], {"key": ROWS})),
    "correlate_nd": ([SQUARE, (2, 2)], {"axes": (0, 1), "masks": UNMASKED}),
    "spline_prefilter": ([SQUARE], {"axis": 1, "order": 3, "mode": "mirror"}),
    "trigonometric_transform": ([SQUARE], {"axis": 1, "name": "dct", "variant": 2}),
    "where": ([SQUARE] * 3, {}),
    "contract": (
        [SQUARE] * 2,
        {"subscripts": Subscripts((0, 1), (1, 2), (0, 2)), "masks": UNMASKED},
    ),
    "sum": ([SQUARE], {"axes": (0,)}),
    "cast": ([SQUARE], {"dtype": complex}),
    "reshape": ([SQUARE], {"shape": (9,)}),
    "require_shape": ([SQUARE], {"shape": SQUARE}),
    "transpose": ([SQUARE], {"axes": (1, 0)}),
    "broadcast": ([SQUARE], {"axes": (1,), "shape": (3, 2, 3)}),
    "concatenate": ([SQUARE] * 3, {"axis": 1}),
}


def ops_with(trait):
    return [name for name, op in BUILT_IN_OPS.items() if getattr(op, trait, None)]


def call_of(name):
    """The kernel as a function of a list of operands, and such a list."""
    shapes, attrs = CALLS.get(name, ([SQUARE], {}))
    rng = np.random.default_rng(0)
    operands = [rng.normal(size=shape) for shape in shapes]
    return lambda operands: BUILT_IN_OPS[name].function(*operands, **attrs), operands


@pytest.mark.parametrize("name", ops_with("linear_in"))
def test_linear_ops_are_linear(name):
    kernel, operands = call_of(name)
    for part in BUILT_IN_OPS[name].linear_in:
        other, mixed = list(operands), list(operands)
        other[part] = [np.cos(x) for x in operands[part]]
        mixed[part] = [3 * x - 5 * np.cos(x) for x in operands[part]]
        np.testing.assert_allclose(kernel(mixed), 3 * kernel(operands) - 5 * kernel(other))


@pytest.mark.parametrize("name", ops_with("moves"))
def test_each_move_is_declared_as_what_it_is(name):
    kernel, operands = call_of(name)
    x, result = operands[0], kernel(operands)
    holds = {
        Moves.COPY: np.isin(result, [0, *np.ravel(operands)]).all(),
        Moves.VIEW: np.shares_memory(result, x),
        Moves.PERMUTATION: sorted(result.flat) == sorted(x.flat),
        Moves.RESHAPE: list(result.flat) == list(x.flat),
        Moves.IDENTITY: np.array_equal(result, x),
    }
    assert holds == {kind: BUILT_IN_OPS[name].moves >= kind for kind in holds}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ops_with("expansion"))
def test_expansions_agree_with_kernels(name, dtype):
    op = BUILT_IN_OPS[name]
    edges = [0.0, -0.0, 0.5, 2.5, -3.0, 0.125, 1250.0, 1e-30, 1e30, np.inf, -np.inf, np.nan]
    x = np.array([*edges, *np.random.default_rng(0).normal(size=200) * 1000], dtype)
    count = op.function.nin if isinstance(op.function, np.ufunc) else 1
    operands = [np.roll(x, shift) for shift in range(count)]
    for attrs in [{"decimals": n} for n in (-2, 0, 2)] if name == "round" else [{}]:
        found, expected = op.expansion(*operands, **attrs), op.function(*operands, **attrs)
        np.testing.assert_allclose(found, expected, rtol=4 * np.finfo(dtype).eps, strict=True)
        assert (np.signbit(found) == np.signbit(expected))[expected == 0].all()


def test_a_saved_module_can_hold_every_kernel_that_it_calls():
    erased_by_lowering = {"identity", "boundary", "pack", "pick"}
    for name, op in BUILT_IN_OPS.items():
        has_code = op in HANDLERS or isinstance(op, Reduction) or getattr(op, "expansion", None)
        if callable(op.kernel) and not has_code and name not in erased_by_lowering:
            kernel = getattr(op, "routine", op.kernel)
            assert definition_of(kernel), f"write the kernel of {name} with def"
