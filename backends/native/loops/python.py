"""A kernel as Python. People read it and tests run it; the machine code comes from LLVM IR."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from gradsmith.backends.common.module import tuple_of
from gradsmith.backends.native import ir
from gradsmith.backends.native.ir import Expr

# The names that the text uses beyond Python's own. docs/native.md says what they mean.
VOCABULARY = (
    "np",
    "scipy",
    "special",
    "allocate",
    "both_masked_multiply",
    "checked",
    "copy",
    "flat",
    "heed_signals",
    "masked_divide",
    "masked_multiply",
    "offset",
    "pointer",
    "shared",
    "stack",
)
_CHOICE, _NOT, _COMPARISON, _OR, _XOR, _AND, _SUM, _PRODUCT, _SIGN, _ATOM = range(10)
_OPERATORS = {
    "less": ("<", _COMPARISON),
    "less_equal": ("<=", _COMPARISON),
    "greater": (">", _COMPARISON),
    "greater_equal": (">=", _COMPARISON),
    "equal": ("==", _COMPARISON),
    "not_equal": ("!=", _COMPARISON),
    "bitwise_or": ("|", _OR),
    "bitwise_xor": ("^", _XOR),
    "bitwise_and": ("&", _AND),
    "add": ("+", _SUM),
    "accumulate": ("+", _SUM),
    "subtract": ("-", _SUM),
    "multiply": ("*", _PRODUCT),
    "divide": ("/", _PRODUCT),
    "floor_divide": ("//", _PRODUCT),
    "remainder": ("%", _PRODUCT),
}
_ON_BOOLEANS = {"add": "bitwise_or", "multiply": "bitwise_and", "invert": "logical_not"}


def as_python(name: str, kernel: ir.Kernel) -> str:
    parameters = [*kernel.inputs, *kernel.buffers]
    arrays = ", ".join(x.detail for x in parameters if x.is_pointer)
    buffers = ", ".join(x.detail for x in kernel.buffers)
    lines = [f"filled = {tuple_of([buffers]) if len(kernel.buffers) == 1 else buffers}"]
    lines = lines if buffers else []
    lines += [f"{arrays} = flat({arrays})"] if arrays else []
    lines += _lines(kernel.body)
    results = tuple_of(["*filled"] * bool(buffers) + [_text(x) for x in kernel.results])
    lines.append(f"return {results if kernel.results or not buffers else 'filled'}")
    return "\n    ".join([f"def {name}({', '.join(x.detail for x in parameters)}):", *lines])


def _lines(body: Sequence[ir.Statement]) -> Iterator[str]:
    for statement in body:
        match statement:
            case ir.Assign(targets, values):
                yield f"{', '.join(map(_text, targets))} = {', '.join(map(_text, values))}"
            case ir.Accumulate(target, combine, factors, unless):
                term = factors[0] * factors[1] if factors[1:] else factors[0]
                term = term if unless is None else ir.where(unless, 0, term)
                if combine == "add" and target.dtype != ir.BOOL:
                    yield f"{_text(target)} += {_text(term)}"
                else:
                    yield f"{_text(target)} = {_text(ir.apply(combine, target, term))}"
            case ir.Copy(target, source, count):
                yield _call("copy", target, source, count)
            case ir.Call(symbol, args):
                yield _call(symbol, *args)
            case ir.Fail(failure, values):
                message = _call(f"{failure.message!r}.format", *values)
                yield f"raise {failure.error.__name__}({message if values else repr(failure[1])})"
            case ir.HeedSignals():
                yield "heed_signals()"
            case ir.Comment(text):
                yield f"# {text}"
            case ir.Nest(title):
                yield f"# {title}"
                yield from _lines(statement.body)
            case ir.If(condition, otherwise):
                yield from _block(f"if {_text(condition)}:", statement.body)
                yield from _block("else:", otherwise) if otherwise else ()
            case ir.While(condition):
                yield from _block(f"while {_text(condition)}:", statement.body)
            case ir.Shared(counter, count, threads, thread):
                head = (
                    f"for {counter.detail}, {thread.detail} in {_call('shared', count, threads)}:"
                )
                yield from _block(head, statement.body)
            case ir.Loop():
                yield from _block(_loop_head(statement), statement.body)


def _block(head: str, body: Sequence[ir.Statement]) -> Iterator[str]:
    yield head
    for line in _lines(body) if body else ["pass"]:
        yield f"    {line}"


def _loop_head(loop: ir.Loop) -> str:
    values = _call("range", *[loop.start] * (loop.start.whole != 0), loop.stop)
    head = f"for {loop.counter.detail} in {f'reversed({values})' if loop.is_reversed else values}:"
    if loop.lanes > 1:
        return f"{head}  # in vectors"
    return f"{head}  # unrolled" if loop.is_unrolled else head


def _call(function: str, *args: Expr) -> str:
    return f"{function}({', '.join(map(_text, args))})"


def _text(x: Expr, least: int = _CHOICE) -> str:
    """The expression, in brackets if it binds less tightly than `least`."""
    text, binding = _written(x)
    return text if binding >= least else f"({text})"


def _written(x: Expr) -> tuple[str, int]:
    op, args = x.op, x.args
    if op == "variable":
        return x.detail, _ATOM
    if op == "number":
        text = _number(x.detail)
        return text, _SIGN if text.startswith("-") else _ATOM
    if op == "every":
        return _written(args[0])
    if op == "element":
        return f"{_text(args[0], _ATOM)}[{_text(args[1])}]", _ATOM
    if x.dtype == ir.BOOL and args and args[0].dtype == ir.BOOL:
        op = _ON_BOOLEANS.get(op, op)
    if op in _OPERATORS:
        sign, binding = _OPERATORS[op]
        left = _text(args[0], binding + (binding == _COMPARISON))
        return f"{left} {sign} {_text(args[1], binding + 1)}", binding
    if op == "where":
        condition, chosen, other = (_text(arg, _NOT) for arg in args)
        return f"{chosen} if {condition} else {other}", _CHOICE
    if op == "within":
        return f"0 <= {_text(args[0], _OR)} < {_text(args[1], _OR)}", _COMPARISON
    if op == "logical_not":
        return f"not {_text(args[0], _NOT)}", _NOT
    if op == "negative":
        return f"-{_text(args[0], _SIGN)}", _SIGN
    if op == "stack":
        return f"stack({x.detail}, {_dtype(x.dtype)})", _ATOM
    if op == "pointer":
        return f"pointer({_text(args[0])}, {_dtype(x.dtype)})", _ATOM
    if op == "cast":
        return _call(_dtype(x.dtype), *args), _ATOM
    library = "" if op in VOCABULARY else "np." if op in vars(np) else "special."
    return _call(library + op, *args), _ATOM


def _dtype(dtype: ir.DType) -> str:
    return f"np.{dtype.name}"


def _number(value: np.generic) -> str:
    text = str(value).replace("inf", "np.inf").replace("nan", "np.nan")
    return text if value.dtype in (ir.FLOAT, ir.INT, ir.BOOL) else f"{_dtype(value.dtype)}({text})"
