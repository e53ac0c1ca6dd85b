"""Single machine operations that Python has no spelling for.

Each takes Numba's typing context and the operands' types, and gives a signature and a function that
writes the instructions. `kernel` knows them by the name of their first parameter.
"""

from __future__ import annotations

from typing import Any

import numba


def call_llvm(builder: Any, name: str, args: Any, **options: Any) -> Any:
    kind = args[0].type
    function = numba.core.cgutils.ir.FunctionType(kind, [kind] * len(args))
    return builder.call(builder.module.declare_intrinsic(name, [kind], function), args, **options)


def data(typing: Any, array: Any) -> Any:
    """A pointer to a C-ordered array's first element. Booleans are read as bytes."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    element = numba.uint8 if array.dtype == numba.boolean else array.dtype
    return numba.types.CPointer(element)(array), write


def pointer(typing: Any, address: Any, dtype: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(dtype.instance_type)(numba.int64, dtype), write


def stack(typing: Any, length: Any, dtype: Any) -> Any:
    """Room on the stack for a fixed number of elements."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = context.get_data_type(dtype.instance_type)
        with builder.goto_entry_block():
            room = builder.alloca(numba.core.cgutils.ir.ArrayType(element, length.literal_value))
            room.align = 64
        return builder.bitcast(room, element.as_pointer())

    return numba.types.CPointer(dtype.instance_type)(length, dtype), write


def copy(typing: Any, target: Any, source: Any, length: Any) -> Any:
    """Copy elements between two pointers, which may be equal."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        numba.core.cgutils.raw_memmove(builder, *args, target.dtype.bitwidth // 8)

    return numba.void(target, source, numba.int64), write


def malloc(typing: Any, size: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cgutils = numba.core.cgutils
        kind = cgutils.ir.FunctionType(cgutils.voidptr_t, [args[0].type])
        function = cgutils.get_or_insert_function(builder.module, kind, "PyMem_RawMalloc")
        return builder.ptrtoint(builder.call(function, args), args[0].type)

    return numba.int64(numba.int64), write


def fetch_add(typing: Any, counters: Any, position: Any, amount: Any) -> Any:
    """Add to a counter that threads share, and give what it held."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), args[2], "seq_cst")

    return numba.int64(counters, numba.int64, numba.int64), write


def heed_signals(typing: Any) -> Any:
    """Run Python's signal handlers, and leave the kernel if one of them raises."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cgutils, python = numba.core.cgutils, context.get_python_api(builder)
        kind = cgutils.ir.FunctionType(cgutils.int32_t, [])
        check = cgutils.get_or_insert_function(builder.module, kind, "PyErr_CheckSignals")
        lock = python.gil_ensure()
        status = builder.call(check, [])
        python.gil_release(lock)
        with builder.if_then(cgutils.is_not_null(builder, status), likely=False):
            context.call_conv.return_exc(builder)

    return numba.void(), write


def where(typing: Any, condition: Any, x: Any, y: Any) -> Any:
    """`x if condition else y`, without a branch."""
    kind = typing.unify_pairs(numba.types.unliteral(x), numba.types.unliteral(y))
    return kind(numba.boolean, kind, kind), lambda _, builder, __, args: builder.select(*args)


def maximum(typing: Any, x: Any, y: Any) -> Any:
    """The greater float; NaN if either is."""
    return x(x, x), lambda _, builder, __, args: call_llvm(builder, "llvm.maximum", args)


def minimum(typing: Any, x: Any, y: Any) -> Any:
    """The lesser float; NaN if either is."""
    return x(x, x), lambda _, builder, __, args: call_llvm(builder, "llvm.minimum", args)


def rint(typing: Any, x: Any) -> Any:
    return x(x), lambda _, builder, __, args: call_llvm(builder, "llvm.rint", args)


def fma(typing: Any, x: Any, y: Any, z: Any) -> Any:
    """`x * y + z` in the type of `x`, always rounded once."""
    return x(x, x, x), lambda _, builder, __, args: call_llvm(builder, "llvm.fma", args)


def muladd(typing: Any, x: Any, y: Any, z: Any) -> Any:
    """`x * y + z` in the type of `x`, rounded once if the processor has that instruction."""
    return x(x, x, x), lambda _, builder, __, args: call_llvm(builder, "llvm.fmuladd", args)


def add_term(typing: Any, total: Any, x: Any) -> Any:
    """`total + x` in a sum whose terms may be added in any order."""
    return x(x, x), lambda _, builder, __, args: builder.fadd(*args, flags=["reassoc"])


def add_product(typing: Any, total: Any, x: Any, y: Any) -> Any:
    """`total + x * y` in a sum whose terms may be added in any order."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        product = builder.fmul(args[1], args[2], flags=["contract"])
        return builder.fadd(args[0], product, flags=["reassoc", "contract"])

    return x(x, x, x), write


def next_branch_has(builder: Any, hints: dict[str, Any]) -> None:
    """Give hints to LLVM about the loop whose body ends here."""

    def branch(target: Any) -> Any:
        del builder.branch
        module = builder.module
        nodes = [module.add_metadata([name, *values]) for name, values in hints.items()]
        loop = numba.core.cgutils.ir.MDValue(module, nodes, str(len(module.metadata)))
        loop.operands = (loop, *nodes)
        jump = builder.branch(target)
        jump.set_metadata("llvm.loop", loop)
        return jump

    builder.branch = branch


def vectorise(typing: Any, vectors: Any) -> Any:
    """At the end of a loop's body: work on this many vectors at once, if vectors can be used."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        number, node = numba.core.cgutils.int32_t, builder.module.add_metadata
        # Unrolling a short loop first would leave nothing to vectorise, but it helps afterwards.
        later = [["llvm.loop.isvectorized", number(1)], ["llvm.loop.unroll.runtime.disable"]]
        hints = {
            "llvm.loop.interleave.count": [number(vectors.literal_value)],
            "llvm.loop.unroll.disable": [],
            "llvm.loop.vectorize.followup_all": [node(hint) for hint in later],
        }
        next_branch_has(builder, hints)

    return numba.void(vectors), write


def unroll(typing: Any) -> Any:
    """At the end of a short loop's body: write all of its iterations out."""
    hints: dict[str, Any] = {"llvm.loop.unroll.full": []}
    return numba.void(), lambda _, builder, __, args: next_branch_has(builder, hints)


def by_width(typing: Any, x: Any, double: Any, single: Any) -> Any:
    """One of two constants, in the type of `x`."""
    return x(x, x, x), lambda _, builder, __, args: args[1 if x.bitwidth == 64 else 2]


def polynomial(typing: Any, x: Any, double: Any, single: Any) -> Any:
    """Horner's rule, on the coefficients for the width of `x`; the highest power comes first."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chosen = numba.core.cgutils.unpack_tuple(builder, args[1 if x.bitwidth == 64 else 2])
        total, *rest = [context.cast(builder, term, numba.float64, x) for term in chosen]
        for term in rest:
            total = call_llvm(builder, "llvm.fmuladd", [total, args[0], term])
        return total

    return x(x, double, single), write


def two_to(typing: Any, k: Any) -> Any:
    """2**k, for a float that holds a whole number in the range of normal exponents."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        digits, bias = (52, 1023) if k.bitwidth == 64 else (23, 127)
        integer = numba.core.cgutils.ir.IntType(k.bitwidth)
        biased = builder.fadd(args[0], args[0].type(2.0**digits + bias))
        exponent = builder.shl(builder.bitcast(biased, integer), integer(digits))
        return builder.bitcast(exponent, args[0].type)

    return k(k), write


def exponent_and_rest(typing: Any, x: Any) -> Any:
    """Floats k and m with x == m * 2**k and m in [0.7, 1.42), for a positive, normal x."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        digits, bias = (52, 1023) if x.bitwidth == 64 else (23, 127)
        integer, real = numba.core.cgutils.ir.IntType(x.bitwidth), args[0].type
        gap = int((2 - 2**0.5) * 2**digits)  # from the bits of sqrt(1/2) to those of 1
        moved = builder.add(builder.bitcast(args[0], integer), integer(gap))
        field = builder.lshr(moved, integer(digits))
        shifted = builder.bitcast(builder.or_(field, integer((bias + digits) << digits)), real)
        fraction = builder.and_(moved, integer(2**digits - 1))
        rest = builder.bitcast(builder.add(fraction, integer((bias << digits) - gap)), real)
        parts = [builder.fsub(shifted, real(2.0**digits + bias)), rest]
        return context.make_tuple(builder, signature.return_type, parts)

    return numba.types.UniTuple(x, 2)(x), write


def two_over_pi_digits() -> list[float]:
    """For each s up to 972, four floats that add up to 2**s * 2/pi modulo 4, to 207 bits."""
    one = 1 << 1300

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** k * (one // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(300))

    ratio = 2 * one * one // (16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239))
    digits = []
    for s in range(973):
        rest = ((ratio << s) + 2 * one) % (4 * one) - 2 * one
        for place in (51, 103, 155, 207):
            unit = one >> place
            digit = (rest + unit // 2) // unit
            digits.append(digit / 2**place)
            rest -= digit * unit
    return digits


def integer_and_digits(typing: Any, x: Any) -> Any:
    """x / 2**s for the least s >= 0 that brings it under 2**53, and that row of digits of 2/pi."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ir = numba.core.cgutils.ir
        integer, real = ir.IntType(64), args[0].type
        digits = two_over_pi_digits()
        table = ir.Constant(ir.ArrayType(real, len(digits)), digits)
        table = numba.core.cgutils.global_constant(builder, "two_over_pi", table)
        bits = builder.bitcast(args[0], integer)
        field = builder.and_(builder.lshr(bits, integer(52)), integer(2047))
        s = call_llvm(builder, "llvm.usub.sat", [field, integer(1075)])
        parts = [builder.bitcast(builder.sub(bits, builder.shl(s, integer(52))), real)]
        for column in range(4):
            position = builder.add(builder.mul(s, integer(4)), integer(column))
            parts.append(builder.load(builder.gep(table, [integer(0), position])))
        return context.make_tuple(builder, signature.return_type, parts)

    return numba.types.UniTuple(numba.float64, 5)(numba.float64), write
