"""Writes a lowered graph as NumPy statements."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gradsmith.backends.module import Module, tuple_of
from gradsmith.backends.routine import Line, Routine
from gradsmith.backends.sizes import bind_sizes, print_dim
from gradsmith.symbolic.graph import topological_order
from gradsmith.symbolic.node import Node
from gradsmith.symbolic.ops.control import split_operands
from gradsmith.symbolic.ops.indexing import Span
from gradsmith.symbolic.ops.reductions import Reduction
from gradsmith.symbolic.types import TensorType, TupleType


def emit(
    inputs: Mapping[str, Node], outputs: Sequence[tuple[str, Node]], taken: Sequence[str]
) -> Routine:
    module = Module([*inputs, *taken])
    sizes, lines = bind_sizes(inputs, module)
    np = module.np
    known = {
        node: name if node.type.shape else f"{module.dtype(node.type.dtype)}({name})"
        for name, node in inputs.items()
    }

    def block(results: Sequence[Node], values: dict[Node, Any], pad: str) -> list[Any]:
        def symbol(s: Any) -> str:
            if hasattr(s, "definer"):
                return f"{module.builtin('int')}({values[s.definer]})"
            return sizes[s]

        def dim(d: Any) -> str:
            return print_dim(d, symbol, module)

        def show(value: Any) -> str:
            return module.value(value, dim)

        def line(text: str) -> None:
            lines.append(Line(pad + text, node.origin))

        def inner(body: Any, arguments: Sequence[str]) -> list[Any]:
            bound = dict(zip(body.parameters, arguments, strict=True))
            return block(body.outputs, bound, pad + "    ")

        def key(indices: Sequence[str]) -> str:
            rest = iter(indices)
            parts = []
            for e in node.attrs.key:
                if isinstance(e, Span):
                    stop = dim(e.start + e.length * e.step)
                    stop = stop if e.step > 0 else f"({stop} if {stop} >= 0 else None)"
                    parts.append(f"{dim(e.start)}:{stop}:{e.step}")
                else:
                    parts.append(next(rest) if e is None else dim(e))
            return ", ".join(parts) or "()"

        for node in topological_order(results, values):
            if node in values:
                continue
            op, a, kind = node.op, node.attrs, node.type
            xs = [values[x] for x in node.operands]
            if op.name == "get" and op.built_in:
                values[node] = xs[0][a[0][1]]
                continue
            many = isinstance(kind, TupleType)
            names = [module.fresh("t", numbered=True) for _ in (kind.items if many else [0])]
            values[node] = names if many else names[0]
            t = tuple_of(names) if many else names[0]
            if op.name == "cond":
                for head, body in ((f"if {xs[0]}:", a.if_true), ("else:", a.if_false)):
                    line(head)
                    line(f"    {t} = {tuple_of(inner(body, xs))}")
            elif op.name == "region":
                line(f"with {np}.errstate(**{show(dict(a.errstate))}):")
                line(f"    {t} = {tuple_of(inner(a.body, xs))}")
            elif op.name in ("scan", "while_loop"):
                control, first, tapes, rest = split_operands(xs, a.carries, a.tapes)
                state, recorded = names[1 : 1 + a.carries], names[1 + a.carries :]
                i, go = module.fresh("i"), module.fresh("go")
                starts = [f"{np}.int64(0)", control, *first, *["[]" for _ in recorded]]
                line(f"{tuple_of([names[0], go, *state, *recorded])} = {tuple_of(starts)}")
                if op.name == "scan":
                    line(f"for {i} in {np}.arange({control})[::{-1 if a.reverse else 1}]:")
                else:
                    line(f"while {go}:")
                    line(f"    {i} = {names[0]}")
                ends = inner(a.body, [i, *state, *[f"{tape}[{i}]" for tape in tapes], *rest])
                for tape, value in zip(recorded, ends[1 + a.carries :], strict=True):
                    line(f"    {tape}.append({value})")
                line(f"    {tuple_of([go, *state])} = {tuple_of(ends[: 1 + a.carries])}")
                line(f"    {names[0]} += 1")
                for tape in recorded if a.reverse else ():
                    line(f"{tape}.reverse()")
            elif op.name == "check":
                line(f"if not {xs[1]}:")
                message = f"{a.failure.message!r}.format({', '.join(xs[2:])})"
                line(f"    raise {show(a.failure.error)}({message})")
                values[node] = xs[0]
            elif op.name == "constant":
                array = a.value.array
                text = module.array(a.value) if array.ndim else module.scalar(array[()])
                line(f"{t} = {np}.broadcast_to({text}, {show(a.shape)})[()]")
            elif op.name == "known_zeros" and not isinstance(kind, TensorType):
                line(f"{t} = []")
            elif op.name == "index":
                line(f"{t} = {xs[0]}[{key(xs[1:])}]")
            elif op.name in ("assign_out_", "add_at"):
                line(f"{t} = {np}.array({xs[0]})")
                if op.name == "add_at":
                    line(f"{np}.add.at({t}, {np}.s_[{key(xs[2:])}], {xs[1]})")
                else:
                    line(f"{t}[{key(xs[2:])}] = {xs[1]}")
                line(f"{t} = {t}[()]")
            elif isinstance(op, Reduction):
                dtype = module.dtype(kind.dtype)
                line(f"{t} = {show(op.ufunc)}.reduce({xs[0]}, {a.axes}, {dtype})")
            else:
                if not op.built_in:
                    function = module.supplied(op.function, op.name)
                elif isinstance(op.kernel, str):
                    function = module.dotted(op.kernel)
                else:
                    function = module.value(op.kernel, hint=op.name)
                line(f"{t} = {function}({', '.join([*xs, *[f'{k}={show(v)}' for k, v in a]])})")
                for name, item in zip(names, kind.items if many else [kind], strict=True):
                    if isinstance(item, TensorType) and not isinstance(op.kernel, str) or many:
                        line(f"{name} = {np}.asarray({name}, {module.dtype(item.dtype)})[()]")
        return [values[node] for node in results]

    results = []
    for (hint, node), value in zip(outputs, block([n for _, n in outputs], known, ""), strict=True):
        results.append(module.fresh(hint))
        lines.append(
            Line(f"{results[-1]} = {np}.array({value}, {module.dtype(node.type.dtype)})[()]")
        )
    return module.routine(lines, results)
