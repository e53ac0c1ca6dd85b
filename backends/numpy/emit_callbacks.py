"""Bodies as functions of the generated module, and calls of a library's solver on those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gradsmith.backends.common.module import tuple_of
from gradsmith.backends.numpy.builder import Builder, Placed, handles
from gradsmith.backends.numpy.finishing import finished
from gradsmith.backends.numpy.steps import Value, is_weakable
from gradsmith.symbolic.ir.dims import expressions_in, symbols_of
from gradsmith.symbolic.ir.graph import Body, all_nodes
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import TensorType
from gradsmith.symbolic.ops.callbacks import Leaf, Path, Source, field_of, solver_call
from gradsmith.symbolic.trees import Structure


@handles(solver_call)
def call_solver(b: Builder, node: Node, *operands: Placed) -> tuple[Placed, ...]:
    attrs = node.attrs

    def text(leaf: Leaf) -> str:
        if leaf.source is Source.STATIC:
            return b.module.value(leaf.key[0], hint="option")
        if leaf.source is Source.CALLBACK:
            body = getattr(attrs, leaf.key)
            return function_of(b, node, body, operands[: attrs.closed], leaf.results)
        x = operands[leaf.key]
        return str(b.owned(x))  # a solver may write into its arrays

    texts = map(text, attrs.leaves)
    args, kwargs = attrs.call.children
    listed = [_printed(child, texts) for child in args.children]
    keywords = zip(kwargs.keys, kwargs.children, strict=True)
    listed += [f"{name}={_printed(child, texts)}" for name, child in keywords]
    is_ours = not isinstance(attrs.routine, str)
    routine = b.module.helper(attrs.routine) if is_ours else b.module.dotted(attrs.routine)
    call = f"{routine}({', '.join(listed)})"
    arrays = tuple(value for value in b.mentioned(call) if value.shape)  # which it may hand back
    answer = b.compute(call, None, bases=arrays)
    pairs = zip(attrs.fields, attrs.types, strict=True)
    return tuple(b.place(_field(b, answer, path, kind), kind.shape) for path, kind in pairs)


def _printed(structure: Structure, texts: Iterator[str]) -> str:
    if structure.kind is None:
        return next(texts)
    items = [_printed(child, texts) for child in structure.children]
    if structure.kind is list:
        return f"[{', '.join(items)}]"
    if issubclass(structure.kind, dict):
        pairs = zip(structure.keys, items, strict=True)
        return "{" + ", ".join(f"{key!r}: {item}" for key, item in pairs) + "}"
    return tuple_of(items)


def _field(b: Builder, answer: Value, path: Path, kind: TensorType) -> Value:
    dtype = b.module.dtype(kind.dtype)
    if not kind.shape and all(type(key) is int for key in path):
        return b.compute(f"{dtype}({answer}{''.join(f'[{key}]' for key in path)})", kind.dtype)
    shape, helper = tuple_of(map(b.dim, kind.shape)), b.module.helper(field_of)
    text = f"{helper}({answer}, {path!r}, {shape}, {b.np}.dtype({dtype}))"
    return b.compute(text, kind.dtype, kind.shape)


def function_of(
    b: Builder, node: Node, body: Body, closed: Sequence[Placed] = (), results: int | None = None
) -> str:
    """An expression for the body as a function of its parameters after the `closed` ones.

    It returns a tuple of all outputs; or else the first few `results`, and a single one bare.
    """
    nodes = list(all_nodes(body.outputs))
    dims = expressions_in(tuple((x.attrs, x.type) for x in nodes))
    symbols = {symbol for dim in dims for symbol in symbols_of(dim)}
    sizes = {symbol: name for symbol, name in b.sizes.items() if symbol in symbols}
    read = {*nodes, *[symbol.definer for symbol in symbols if hasattr(symbol, "definer")]}
    bound = {x: at for x, at in zip(body.parameters, closed, strict=False) if x in read}
    parameters = [*bound, *body.parameters[len(closed) :]]

    def define() -> str:
        inner = Builder(b.module, dict(sizes), body.outputs, b.names.inside(node, body))
        inner.in_loop, inner.in_errstate = True, b.in_errstate
        given = []
        for x in parameters:
            inner.note = inner.names[x]._replace(place=None)
            value, inner.placed[x] = _parameter(inner, x.tensor_type, is_ours=x in bound)
            given.append(value)
        outputs = inner.run(body.outputs)[:results]
        inner.main.ends = [inner.owned(x) for x in outputs]
        lines, returned = finished(inner, ["result"] * len(outputs), given)
        name, names = b.module.fresh("callback"), [str(value.name) for value in given]
        result = returned[0] if results == 1 else tuple_of(returned)
        texts = [*[line.text for line in lines], f"return {result}"]
        header = f"def {name}({', '.join([*sizes.values(), *names])}):"
        b.module.definitions.append("\n".join([header, *[f"    {x}".rstrip() for x in texts]]))
        return name

    name = b.module.once((body, len(closed), results, b.in_errstate), define)
    given = [b.full(x) if x.shape else b.plain(x.value) for x in bound.values()]
    given = [x if x.shape or is_weakable(x.dtype) else b.strong(x) for x in given]
    arguments = [*map(b.dim, sizes), *map(str, given)]
    partial = b.module.dotted("functools.partial") if arguments else ""
    return f"{partial}({name}, {', '.join(arguments)})" if arguments else name


def _parameter(b: Builder, kind: TensorType, *, is_ours: bool) -> tuple[Value, Placed]:
    is_weak = not kind.shape and is_weakable(kind.dtype)
    given = value = b.value(kind.dtype, kind.shape, weak=is_weak and is_ours, note=b.note)
    if not kind.shape and not is_ours:  # a solver passes any kind of number, or a 0-d array
        strong = f"{b.module.dtype(kind.dtype)}({value})"
        value = b.plain(value) if is_weak else b.shared(strong, kind.dtype)
    return given, b.place(value, kind.shape)
