"""Expressions of the loop IR as LLVM instructions, for all lanes of a vector loop at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

from gradsmith.backends.native import ir
from gradsmith.backends.native.functions.formulas import formula_for
from gradsmith.backends.native.ir import BOOL, BYTE, FLOAT, INT, Expr
from gradsmith.backends.native.llvm import memory, support
from gradsmith.backends.native.llvm.function import Function
from gradsmith.backends.native.llvm.registers import (
    POINTER,
    Affine,
    Lazy,
    Value,
    as_affine,
    constant,
    suffix_of,
    type_of,
)

# For floats, signed integers, and unsigned integers or booleans.
_OPCODES = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "", ""),
    "quotient": ("", "sdiv", "udiv"),
    "bitwise_and": ("", "and", "and"),
    "bitwise_or": ("", "or", "or"),
    "bitwise_xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "greater": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    "greater_equal": ("fcmp oge", "icmp sge", "icmp uge"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
    "within": ("", "icmp ult", ""),
}
_INTRINSICS = {
    **{name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fma")},
    "absolute": "fabs",
    "muladd": "fmuladd",
}
_MOST_TERMS = 8  # of an index that is kept as a sum
_INLINING_WORK = 4096  # elements; in a smaller nest a long formula is a call, which compiles once
_NO_MEMORY = ir.Failure(MemoryError, "no memory is left for a loop's tape")


class Expressions:
    def __init__(self, f: Function, read: Callable[[Hashable], Lazy]) -> None:
        self.f, self._read = f, read
        self.mask: Value | None = None  # the lanes that are active, if not all are
        self.used: int | None = None  # if the loop's own mask is that many first lanes
        self.may_be_idle = False  # whether it can be that none is
        self.work: int | None = None  # of the nest that is open
        self._known: dict[Expr, Lazy] = {}

    def lazy(self, x: Expr) -> Lazy:
        self._known = {}  # variables and memory may have changed
        return self._lazy(x)

    def value(self, x: Expr) -> Value:
        return self.f.plain(self.lazy(x))

    def access(self, element: Expr) -> memory.Access:
        self._known = {}
        return self._access(element)

    def apply(self, op: str, *operands: Value) -> Value:
        return self.on_values(functools.partial(ir.apply, op), operands)

    def on_values(self, build: Callable[..., Expr], operands: Sequence[Value]) -> Value:
        standins = [ir.variable("", x.dtype) for x in operands]
        self._known.update(zip(standins, operands, strict=True))
        return self._value(build(*standins))

    def _value(self, x: Expr) -> Value:
        return self.f.plain(self._lazy(x))

    def _lazy(self, x: Expr) -> Lazy:
        found = self._known.get(x)
        if found is None:
            found = self._known[x] = self._computed(x)
        return found

    def _computed(self, x: Expr) -> Lazy:
        f, args = self.f, x.args
        match x.op:
            case "variable":
                return self._read(x.detail)
            case "number":
                return constant(x.detail, x.dtype)
            case "element":
                return self._load(x)
            case "checked":
                return self._checked(x)
            case "stack":
                kind = type_of(BYTE if x.dtype == BOOL else x.dtype)
                return f.first(f"alloca [{x.detail} x {kind}], align 64", POINTER)
            case "offset":
                return self._access(args[0][args[1]]).pointer
            case "pointer":
                return f.convert("inttoptr", self._value(args[0]), POINTER)
            case "allocate":
                address = f.here(f.call(support.ALLOCATE, "i64", *map(self._value, args)), INT)
                f.leave_if(self.apply("equal", address, constant(0)), f.status_of(_NO_MEMORY))
                return address
            case "where":
                return f.select(*map(self._value, args))
            case "every":
                return self._every(args[0])
            case "rarely":
                return self._rarely(*args)
            case "reinterpret":
                return f.convert("bitcast", self._value(args[0]), x.dtype)
            case "convert":
                return self._converted(self._value(args[0]), x.dtype)
            case "external":
                return self._external(x.detail, [self._value(arg) for arg in args])
            case "within" if f.is_within(*map(self._lazy, args)):
                return constant(True, BOOL)
            case "maximum" if x.dtype == INT:
                wholes = [(as_affine(self._lazy(arg)) or Affine(step=1)).whole for arg in args]
                if wholes[0] is not None and wholes[1] is not None:  # a fixed count of iterations
                    return constant(max(wholes[0], wholes[1]))
            case "add" | "subtract" | "multiply" if x.dtype == INT:
                if affine := self._affine(x.op, *[as_affine(self._lazy(arg)) for arg in args]):
                    return affine
        return self._elementwise(x)

    def _elementwise(self, x: Expr) -> Lazy:
        f, op = self.f, x.op
        formula = formula_for(op, [arg.dtype for arg in x.args], x.dtype)
        if formula and formula.alone and self.work is None:
            return self._lazy(formula.alone(*x.args))
        if formula and formula.expand:
            if formula.alone and (self.work or 0) < _INLINING_WORK:
                return self._shared(op, formula.expand, [self._value(arg) for arg in x.args])
            return self._lazy(formula.expand(*x.args))
        values = [self._value(arg) for arg in x.args]
        if op == "negative":
            return f.pure(f"fneg {values[0]}", x.dtype, values[0].lanes, *values)
        if op in _INTRINSICS:
            return f.intrinsic(_INTRINSICS[op], *values)
        opcode = _OPCODES[op][{"f": 0, "i": 1}.get(values[0].dtype.kind, 2)]
        return f.binary(opcode, values[0], values[1], x.dtype)

    @staticmethod
    def _affine(op: str, x: Affine | None, y: Affine | None) -> Affine | None:
        if x is None or y is None or len(x.terms) + len(y.terms) > _MOST_TERMS:
            return None
        if op != "multiply":
            return x.plus(y if op == "add" else y.times(-1))
        if x.whole is not None:
            return y.times(x.whole)
        return None if y.whole is None else x.times(y.whole)

    def _access(self, element: Expr) -> memory.Access:
        array, index = element.args
        mask = self.used if self.used and not self.may_be_idle else self.mask
        return memory.access_to(self.f, self._value(array), element.dtype, self._lazy(index), mask)

    def _load(self, element: Expr) -> Value:
        f, access = self.f, self._access(element)
        if access.lanes == 1 and self.mask and self.may_be_idle:
            # With no lane active the element need not exist.
            harmless = f.first("alloca i64", POINTER)
            access = access._replace(
                pointer=f.select(f.any_of(self.mask), access.pointer, harmless)
            )
        return memory.load(f, access, is_unchanged=bool(element.detail))

    def _checked(self, x: Expr) -> Lazy:
        f = self.f
        if f.is_within(*map(self._lazy, x.args)):
            return self._lazy(x.args[0])
        given, length = map(self._value, x.args)
        index = self.on_values(lambda i, n: ir.where(i < 0, i + n, i), [given, length])
        is_bad = f.binary("icmp uge", index, length, BOOL)
        if self.mask and (is_bad.lanes > 1 or self.may_be_idle):
            is_bad = f.binary("and", is_bad, self.mask)
        is_bad = f.any_of(is_bad)
        with f.back_at(f.home_of(is_bad)):  # ahead of every load that uses the index
            done = f.regions[-1].known
            if f"checked {is_bad}" not in done:
                done[f"checked {is_bad}"] = is_bad
                f.leave_if(is_bad, f.status_of(x.detail))
        return index

    def _every(self, test: Expr) -> Value:
        """Lanes lie on a line, so the first and the last decide."""
        f = self.f
        if test.op == "bitwise_and":
            return f.binary("and", *map(self._every, test.args))
        index, length = as_affine(self._lazy(test.args[0])), self._value(test.args[1])
        if index is None:
            return constant(False, BOOL)
        ends = [index.plus(Affine((), index.step * n, -index.step)) for n in (0, f.lanes - 1)]
        return f.binary("and", *[f.binary("icmp ult", f.plain(x), length, BOOL) for x in ends])

    def _rarely(self, condition: Expr, rare: Expr, usual: Expr) -> Value:
        f, flags, name = self.f, self._value(condition), self.f.name("%rare")
        f.write(name, otherwise := self._value(usual))
        known = dict(self._known)
        f.branch(
            f.any_of(flags),
            lambda: f.write(name, f.select(flags, self._value(rare), otherwise)),
            is_rare=True,
        )
        self._known = known
        return f.plain(f.regions[-1].variables.pop(name))

    def _converted(self, x: Value, dtype: ir.DType) -> Value:
        source, is_wider = x.dtype, dtype.itemsize > x.dtype.itemsize or x.dtype == BOOL
        if type_of(source) == type_of(dtype):
            return x._replace(dtype=dtype)
        if source.kind == "f":
            opcode = "fptosi" if dtype.kind != "f" else "fpext" if is_wider else "fptrunc"
        elif dtype.kind == "f":
            opcode = "sitofp" if source.kind == "i" else "uitofp"
        else:
            opcode = "trunc" if not is_wider else "sext" if source.kind == "i" else "zext"
        return self.f.convert(opcode, x, dtype)

    def _shared(self, op: str, expand: Callable[..., Expr], args: Sequence[Value]) -> Value:
        """A formula as a function of the module."""

        def write(inner: Function, parameters: Sequence[Value]) -> Value:
            expressions = Expressions(inner, inner.read)
            expressions.work = _INLINING_WORK
            return expressions.on_values(expand, parameters)

        return self._called(op, args, write)

    def _external(self, symbol: str, args: Sequence[Value]) -> Value:
        """A function of float64 numbers from a library, called for each lane."""
        f, symbol = self.f, symbol.replace("$", support.PREFIX)
        # Cython's functions take one more argument, which says to skip Python's dispatch.
        extra = [constant(0, ir.INT32)] * symbol.startswith("scipy.")
        if all(x.lanes == 1 for x in args):
            return f.pure(f.call(symbol, "double", *args, *extra), FLOAT, 1, *args)

        def write(inner: Function, parameters: Sequence[Value]) -> Value:
            def one_lane() -> Value:
                lane, results = (inner.plain(inner.read(name)) for name in ("lane", "results"))
                items = [inner.here(f"extractelement {x}, {lane}", FLOAT) for x in parameters]
                result = inner.here(inner.call(symbol, "double", *items, *extra), FLOAT)
                text = f"insertelement {results}, {result}, {lane}"
                inner.write("results", inner.here(text, FLOAT, results.lanes))
                inner.write("lane", lane := inner.binary("add", lane, constant(1)))
                return inner.binary("icmp ult", lane, constant(results.lanes), BOOL)

            inner.write("lane", constant(0))
            inner.write("results", parameters[0])
            inner.repeat({"lane", "results"}, one_lane, hoists=False)
            return inner.plain(inner.read("results"))

        return self._called(f"each.{symbol}", args, write)

    def _called(
        self, name: str, args: Sequence[Value], write: Callable[[Function, Sequence[Value]], Value]
    ) -> Value:
        """A call of a function that `write` defines once for each type."""
        f = self.f
        args = f.alike(*args)
        dtype, lanes = args[0].dtype, args[0].lanes
        symbol, kind = f"{name}.{suffix_of(dtype, lanes)}", type_of(dtype, lanes)
        if symbol not in f.unit.globals:
            inner = Function(f.unit, {})
            parameters = [Value(f"%x{n}", dtype, lanes) for n in range(len(args))]
            body = inner.body(write(inner, parameters))
            listed = ", ".join(map(str, parameters))
            f.unit.globals[symbol] = f"define internal {kind} @{symbol}({listed}) #0 {body}"
        return f.pure(f.call(symbol, kind, *args), dtype, lanes, *args)
