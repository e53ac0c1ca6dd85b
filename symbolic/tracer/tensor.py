"""`Tensor`: the mutable handle on a node that user code computes with."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeAlias

import numpy as np

from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.dims import (
    Dim,
    Shape,
    as_declared,
    canonical,
    definers_in,
    has_argument_size,
    is_expression,
    is_static,
    is_whole,
    named_size,
    product,
)
from gradsmith.symbolic.ir.leaves import constant_node, dim_of, new_serial, node_of
from gradsmith.symbolic.ir.node import Node, make_node
from gradsmith.symbolic.ir.notes import note_traced
from gradsmith.symbolic.ir.op import Moves, Op
from gradsmith.symbolic.ir.tuples import results_of
from gradsmith.symbolic.ir.types import Array, DTypeLike, Function, Number, TensorType, TupleType
from gradsmith.symbolic.ops.control import check
from gradsmith.symbolic.tracer import registry
from gradsmith.symbolic.tracer.registry import Arguments, Keywords
from gradsmith.symbolic.tracer.scope import Storage, current_scope, known_value
from gradsmith.symbolic.tracer.traced_ints import traced_ints

if TYPE_CHECKING:
    import sympy

    _operator: Any = None


class Form(enum.IntEnum):
    """What the real value is. The three promote differently, and only an array is mutable."""

    PYTHON = 0  # a Python number: weak, as in NEP 50
    SCALAR = 1  # a NumPy scalar
    ARRAY = 2


class View(Protocol):
    """How a tensor shows part or all of another's memory."""

    def read(self, base: Tensor) -> Tensor: ...

    def write(self, base: Tensor, value: Tensor) -> Tensor:
        """The base's new contents once the view holds `value`."""

    def lay_out(self, base: np.ndarray) -> np.ndarray | None:
        """The same view of a real array, to learn its strides; None if sizes are not known."""


class Tensor:
    """A symbolic array. NumPy's functions and operators work on it and build a graph."""

    __slots__ = ("__weakref__", "_form", "_seen", "_storage", "_type", "_views")
    # A subclass's own behaviour, which `_dressing.put_on(tensor)` gives to its replacement.
    _dressing: Any = None
    __array_priority__ = 1000
    __pandas_priority__ = 5000
    # Identity, so that tensors can sit in sets such as `no_grad_set` although `==` is elementwise.
    __hash__ = object.__hash__

    def __init__(self, node: Node, form: Form | None = None, *, row_major: bool = True) -> None:
        # The rules for loops also hold tapes in tensors, but only to hand them on.
        self._type: TensorType = node.type  # type: ignore[assignment]
        if not isinstance(node.type, TensorType) or node.type.shape:
            form = Form.ARRAY
        self._form = Form.SCALAR if form is None else form
        self._storage = Storage(node, row_major=row_major)
        self._views: tuple[View, ...] = ()
        self._seen: tuple[Node, Storage] | None = None

    @property
    def _node(self) -> Node:
        """The value that the tensor holds now."""
        storage = self._storage
        if not self._views:
            return storage.read()
        if self._seen is not None and storage.invalidated_at is None:
            base, seen = self._seen
            if base is storage.node and (seen.writer is None or seen.writer.is_open):
                return seen.read()
        value = Tensor(storage.read())
        for view in self._views:
            value = _read_through(view, value)
        self._seen = (storage.node, value._storage)
        return value._node

    @property
    def _row_major(self) -> bool:
        """Whether strides surely fall from the first axis to the last."""
        if not isinstance(self._type, TensorType) or self._type.ndim < 2:
            return True
        return self._storage.row_major and not any(
            getattr(view, "permutes", False) for view in self._views
        )

    def _view(self, view: View) -> Tensor:
        """A tensor on the same memory."""
        result = Tensor(_read_through(view, self)._node, Form.ARRAY)
        result._seen = (self._storage.node, result._storage)
        result._storage, result._views = self._storage, (*self._views, view)
        return result

    def _store(self, value: Tensor) -> None:
        """Replace the whole contents by `value`, which has this tensor's type."""
        bases = [Tensor(self._storage.read())] if self._views else []
        for view in self._views[:-1]:
            bases.append(view.read(bases[-1]))
        for view, base in zip(reversed(self._views), reversed(bases), strict=True):
            value = view.write(base, value)
        self._storage.write(value._node)

    @property
    def dtype(self) -> np.dtype:
        return self._type.dtype

    @property
    def ndim(self) -> int:
        return self._type.ndim

    @property
    def shape(self) -> tuple[Any, ...]:
        """Ints, SymPy expressions for named sizes, and tensors for sizes that depend on data."""
        shape = self._type.shape
        return shape if is_static(shape) else tuple(map(self._shown, shape))

    @property
    def size(self) -> Any:
        return self._shown(product(self._type.shape))

    def _shown(self, dim: Dim) -> Dim | Tensor:
        if not (definers_in(dim) or has_argument_size(dim)):
            return as_declared(dim)
        _ = self._node  # the scope must see where the size comes from
        return Tensor(node_of(dim), Form.PYTHON)

    @property
    def stop_gradient(self) -> bool:
        """Whether no gradient can flow into this tensor."""
        return self._node.stopped

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object
    ) -> object:
        return registry.call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(
        self, function: Function, types: object, args: Arguments, kwargs: Keywords
    ) -> object:
        return registry.call_function(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return registry.attribute(self, name)

    def __getitem__(self, key: object) -> Tensor:
        return registry.call_function(operator.getitem, (self, key), {})

    def __setitem__(self, key: object, value: Operand) -> None:
        registry.call_function(operator.setitem, (self, key, value), {})

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        length = self._type.shape[0]
        if has_argument_size(length):
            return int(Tensor(node_of(length))._concrete("len()", "use a `for` statement"))
        known = known_value(node_of(length)) if definers_in(length) else length
        if not isinstance(known, int | np.integer | np.ndarray):
            raise TraceError(
                "len(), unpacking and comprehensions need a length known while tracing; use "
                ".shape[0], or a `for` statement"
            )
        return int(known)

    def __iter__(self) -> Iterator[Tensor]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return (self[i] for i in range(len(self)))

    def _concrete(self, use: str, way_out: str) -> np.ndarray:
        """The value itself. If it depends on the arguments, only a bool or int can be followed."""
        value, scope = known_value(self._node), current_scope()
        if value is None and scope and not self.ndim and self.dtype.kind in "biu":
            followed = scope.root.follow_value(self._node)
            value = None if followed is None else self.dtype.type(followed)
        if value is None:
            raise TraceError(f"{use} needs the value of a traced {self._type}; {way_out}")
        return np.array(value)

    def __bool__(self) -> bool:
        is_test = self._type.size == 1 and not self._node.is_constant
        test = self.astype(bool).reshape(()) if is_test else self
        return bool(test._concrete("`if` or bool()", "use gs.cond, gs.while_loop or np.where"))

    def __float__(self) -> float:
        return float(self._concrete("float()", "use NumPy's functions on it instead"))

    def __complex__(self) -> complex:
        return complex(self._concrete("complex()", "use .astype(complex)"))

    def __int__(self) -> int:
        return int(self._concrete("int()", "use .astype(int)"))

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(self._concrete("use as a Python int", "pass a Python int"))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        way_out = "use np.stack to join traced values, and gs.define_op to wrap foreign code"
        return np.asarray(self._concrete("conversion to a NumPy array", way_out), dtype)

    def _sympy_(self) -> NoReturn:
        """Makes `size * tensor` fall to the tensor's own operator."""
        import sympy

        raise sympy.SympifyError(f"{self!r} is not a SymPy expression; use gs.to_sympy")

    def __copy__(self) -> Tensor:
        return snapshot(self)

    def __deepcopy__(self, memo: object) -> Tensor:
        return snapshot(self)

    def __reduce__(self) -> NoReturn:
        raise TraceError("a traced value cannot be pickled; pickle the compiled function")

    def __repr__(self) -> str:
        node = self._storage.node
        name = node.attrs.name if node.op.name == "variable" else node.op.name
        return f"<Tensor {'view of ' if self._views else ''}{name}: {self._type}>"

    if TYPE_CHECKING:  # the operators are set below
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _operator
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __matmul__ = _operator
        __lt__ = __le__ = __gt__ = __ge__ = __and__ = __or__ = __xor__ = __rmatmul__ = _operator
        __neg__ = __abs__ = __invert__ = __eq__ = __ne__ = _operator


# What `as_tensor` makes a tensor of; it refuses anything else.
Operand: TypeAlias = "Tensor | Array | Number | Dim | Sequence[Operand]"


def _read_through(view: View, base: Tensor) -> Tensor:
    """What a view shows. In a symbolic graph even one of the whole base is a value of its own."""
    value = view.read(base)
    return snapshot(value) if current_scope() is None and value._node is base._node else value


def _operate(ufunc: np.ufunc, mode: str, *operands: Any) -> Any:
    """A Python operator. Unlike its ufunc, it keeps Python numbers weak."""
    if mode == "in place" and operands[0]._form is Form.ARRAY:
        result = registry.call_function(ufunc, operands, {"out": operands[0]})
        dressing = getattr(operands[1], "_dressing", None)  # `array += series` is a Series
        return dressing.put_on(result) if dressing and operands[1].ndim == result.ndim else result
    declines = getattr(type(operands[-1]), "__array_ufunc__", True) is None
    if declines or operands[-1] is None or isinstance(operands[-1], str):
        return NotImplemented
    if mode == "reflected":
        operands = operands[::-1]
    if not all(map(is_python_number, operands)):
        return registry.call_function(ufunc, operands, {})
    numbers = [as_tensor(operand) for operand in operands]
    if not ufunc.__name__.startswith("bitwise"):  # Python's bools count as ints
        numbers = [x.astype(np.int64) if x.dtype == bool else x for x in numbers]
    if ufunc is np.power and type(operands[1]) is int and operands[1] < 0:
        numbers[0] = numbers[0] * 1.0
    result = registry.call_function(ufunc, numbers, {})
    for item in result if isinstance(result, tuple) else (result,):
        item._form = Form.PYTHON
    return result


def is_python_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value._form is Form.PYTHON
    return type(value) in (bool, int, float, complex) or is_expression(value)


def _define_operators() -> None:
    def method(ufunc: np.ufunc, mode: str) -> Function:
        return lambda *operands: _operate(ufunc, mode, *operands)

    arithmetic = {
        "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide,
        "floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "matmul": np.matmul,
        "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
        "lshift": np.left_shift, "rshift": np.right_shift, "divmod": np.divmod,
    }  # fmt: skip
    others = {
        "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
        "eq": np.equal, "ne": np.not_equal, "neg": np.negative, "pos": np.positive,
        "abs": np.absolute, "invert": np.invert,
    }  # fmt: skip
    for name, ufunc in (arithmetic | others).items():
        setattr(Tensor, f"__{name}__", method(ufunc, "plain"))
    for name, ufunc in arithmetic.items():
        setattr(Tensor, f"__r{name}__", method(ufunc, "reflected"))
        setattr(Tensor, f"__i{name}__", method(ufunc, "in place"))


_define_operators()


def contains_tensor(value: object) -> bool:
    """Whether `value` is a tensor, or nested lists and tuples that hold one."""
    if isinstance(value, list | tuple):
        return any(map(contains_tensor, value))
    return isinstance(value, Tensor)


def as_tensor(value: object) -> Tensor:
    """`value` itself if it is a tensor; else a new tensor, stacking nested sequences."""
    if isinstance(value, Tensor):
        return value
    if type(value) is int and not -(2**63) <= value < 2**63:
        value = float(value)
    if type(value) in (bool, int, float, complex):
        return Tensor(constant_node(value), Form.PYTHON)
    if is_expression(value):
        return _from_sizes(as_dim(value))
    if isinstance(value, list | tuple) and contains_tensor(value):
        return np.stack([as_tensor(item) for item in value])
    if isinstance(value, np.ndarray):
        return Tensor(constant_node(value), Form.ARRAY, row_major=value.flags.c_contiguous)
    return Tensor(constant_node(value))


def _from_sizes(expression: sympy.Expr) -> Tensor:
    """Arithmetic on named sizes, as the Python number that it gives for real sizes."""
    if is_whole(expression):
        return Tensor(node_of(expression), Form.PYTHON)
    if expression.is_number:
        return as_tensor(float(expression) if expression.is_extended_real else complex(expression))
    name = type(expression).__name__
    operands = [_from_sizes(operand) * 1.0 for operand in expression.args]
    ufuncs = {"Add": np.add, "Mul": np.multiply, "Pow": np.power, "log": np.log, "exp": np.exp}
    if name not in ufuncs:
        raise TraceError(f"{name} of a size is not supported; convert it with gs.from_sympy")
    result = functools.reduce(ufuncs[name], operands) if operands[1:] else ufuncs[name](*operands)
    return Tensor(result._node, Form.PYTHON)


def as_dim(value: Any) -> Dim:
    """A size as users give it (an int, a name, a SymPy expression or a traced int) as a `Dim`."""
    if isinstance(value, str):
        return named_size(value)
    if is_expression(value):
        named = [symbol for symbol in value.free_symbols if not hasattr(symbol, "definer")]
        return canonical(value.xreplace({symbol: named_size(symbol) for symbol in named}))
    if isinstance(value, Tensor) and not value._node.is_constant:
        if value.ndim or value.dtype.kind not in "iu":
            raise TypeError(f"a size must be an integer, not {value._type}")
        node = value.astype(np.int64, copy=False)._node
        if watcher := traced_ints():
            watcher.check_size(node)
        return dim_of(node)
    return operator.index(value)


def as_shape(value: Any) -> Shape:
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    return tuple(map(as_dim, value)) if is_sequence else (as_dim(value),)


def _new_tensor(node: Node, *, row_major: bool = True) -> Tensor:
    """A tensor for a value just computed. In a symbolic graph it equals no other tensor."""
    scope = current_scope()
    if scope is not None:
        scope.count_op()
        if watcher := traced_ints():
            watcher.sources(node)
    elif node.operands and not node.is_constant:
        node = make_node(node.op, node.operands, node.attrs, node.type, new_serial())
    note_traced(node)
    return Tensor(node, row_major=row_major)


def apply(op: Op, values: Sequence[object], attrs: Mapping[str, object]) -> Any:
    """The result of an op, or a tuple of them, on values of exactly the types that it takes."""
    operands = [as_tensor(value) for value in values]
    node = op.node(*[operand._node for operand in operands], **attrs)
    scope = current_scope()
    if scope is not None and scope.root.before_op is not None and op is not check:
        scope.root.before_op(node)
    row_major = all(operand._row_major for operand in operands)
    if isinstance(node.type, TupleType):
        note_traced(node)
        return tuple(_new_tensor(item, row_major=row_major) for item in results_of(node))
    return _new_tensor(node, row_major=row_major)


Op.apply_to_tensors = apply

identity = Op("identity", lambda x: x, lambda x: x, moves=Moves.IDENTITY, batches=True, cost="free")


def snapshot(x: Tensor, form: Form | None = None) -> Tensor:
    """A new row-major tensor with the value that `x` has now."""
    node = x._node
    if current_scope() is None and not node.is_constant:
        node = _new_tensor(identity.node(node))._node
    return Tensor(node, x._form if form is None else form)
