"""The code that makes a call's changes to outside objects, once its values have been computed."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import copy
import functools
import io
import itertools
import pickle
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gradsmith.capture.outside.kept_values import is_fixed_view, tensors_in
from gradsmith.capture.outside.libraries import is_read_by_attribute, package_of
from gradsmith.capture.outside.objects import (
    is_constant,
    is_container,
    is_dataclass_instance,
    is_size,
    rebuilt,
)
from gradsmith.capture.outside.places import ABSENT, store
from gradsmith.capture.outside.recording import Recording, refuse_change
from gradsmith.capture.outside.writes import refill
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ops.indexing import numpy_key
from gradsmith.symbolic.tracer.scope import Storage
from gradsmith.symbolic.tracer.tensor import Form, Tensor, as_tensor
from gradsmith.symbolic.tracer.views import IndexView, TransposeView
from gradsmith.symbolic.trees import flatten_tree, stored_attributes

_POSTPONED: contextvars.ContextVar[list[Callable[[], None]] | None]
_POSTPONED = contextvars.ContextVar("postponed writes", default=None)


class WriteBack(NamedTuple):
    labels: list[str]  # of what is changed
    nodes: list[Node]  # the values that the generated code must give for it
    function: Callable[..., None]

    def apply(
        self, subject: object, inputs: Sequence[object], values: Sequence[object], result: object
    ) -> None:
        """Make the changes of a call that had these inputs, values of `nodes`, and result."""
        postponed = _POSTPONED.get()
        if postponed is None:
            self.function(subject, inputs, values, result)
        else:
            postponed.append(functools.partial(self.function, subject, inputs, values, result))


@contextlib.contextmanager
def postponing_writes() -> Iterator[list[Callable[[], None]]]:
    """The changes of the calls in the block are made only as it ends."""
    postponed: list[Callable[[], None]] = []
    token = _POSTPONED.set(postponed)
    try:
        yield postponed
    finally:
        _POSTPONED.reset(token)
    for write in postponed:
        write()


def plan_write_back(
    recording: Recording, arguments: Iterable[Tensor], results: Sequence[object]
) -> WriteBack | None:
    """From the open recording, the tensors for the call's arguments, and its result's leaves."""
    writes, constant = recording.writes, recording.guards.constant
    if not writes:
        return None
    if writes.repeated:
        refuse_change(writes.repeated)
    inputs = [*arguments, *[item.tensor for item in recording.inputs]]
    builder = _Builder(recording, inputs, results)
    labels, changes = [], []
    for binding in writes.changed_bindings():
        place = binding.place
        labels.append(place.label)
        value = builder.text(writes.values[place.key], place.label)
        changes.append(f"{constant(store)}({place.path}, {constant(place.name)}, {value})")
    for found in writes.touched.values():
        if found.has_changed and found.original is not None:
            labels.append(found.label)
            items = builder.contents(found.container, found.label)
            if found.is_log:
                changes.append(f"{found.path}.extend({items})")
            else:
                changes.append(f"{constant(refill)}({found.path}, {items})")
    if not changes:
        return None
    function = recording.guards.function("inputs, values, result", [*builder.lines, *changes])
    return WriteBack(labels, builder.nodes, function)


class _Builder:
    """Writes lines that build the plain form of traced values: one new object for each."""

    def __init__(
        self, recording: Recording, inputs: Sequence[Tensor], results: Sequence[object]
    ) -> None:
        self.lines: list[str] = []
        self.nodes: list[Node] = []
        self._recording, self._constant = recording, recording.guards.constant
        self._names = recording.paths_of_stand_ins()
        self._numbers = itertools.count()
        self._kept: list[object] = []  # so that the ids in `_names` stay taken
        self._label = ""
        self._memory: dict[Storage, str] = {}
        for i, x in enumerate(results):
            if type(x) is Tensor and x._form is Form.ARRAY and x.ndim and not x._views:
                self._memory[x._storage] = f"{self._constant(flatten_tree)}(result)[0][{i}]"
        for i, x in enumerate(inputs):
            if x._form is Form.ARRAY:
                self._memory[x._storage] = f"inputs[{i}]"

    def text(self, value: object, label: str) -> str:
        """An expression for `value`, which is being stored in `label`."""
        self._label = label
        return self._text(value)

    def contents(self, container: Any, label: str) -> str:
        self._label = label
        return self._contents(container)

    def _contents(self, container: Any) -> str:
        if not isinstance(container, dict):
            return f"[{', '.join(map(self._text, container))}]"
        pairs = [f"{self._text(key)}: {self._text(item)}" for key, item in container.items()]
        return f"{{{', '.join(pairs)}}}"

    def _text(self, value: object) -> str:
        if id(value) in self._names:
            return self._names[id(value)]
        if isinstance(value, str) and "<traced " in value:
            self._refuse("text that shows a traced value")
        if value is ABSENT or (is_constant(value) and not isinstance(value, tuple)):
            return self._constant(value)
        origin = self._recording.origin(value)
        if origin is not None:
            return origin.path
        if isinstance(value, Tensor) or is_size(value):
            return self._define(value, self._array(as_tensor(value)))
        if isinstance(value, types.MethodType):
            parts = f"{self._text(value.__func__)}, {self._text(value.__self__)}"
            return self._define(value, f"{self._constant(types.MethodType)}({parts})")
        if isinstance(value, tuple) and is_container(value):
            empty = self._constant(rebuilt(value, [None] * len(value)))
            return self._define(
                value, f"{self._constant(rebuilt)}({empty}, {self._contents(value)})"
            )
        if is_container(value) or type(value) is set:
            return self._container(value)
        if is_read_by_attribute(value):
            return self._instance(value)
        return self._define(value, f"{self._constant(pickle.loads)}({self._pickled(value)})")

    def _define(self, value: object, expression: str) -> str:
        name = self._names[id(value)] = f"new{next(self._numbers)}"
        self._kept.append(value)
        self.lines.append(f"{name} = {expression}")
        return name

    def _container(self, value: Any) -> str:
        if isinstance(value, collections.defaultdict):
            new = f"{self._constant(type(value))}({self._text(value.default_factory)})"
        else:
            empty = copy.copy(value)
            empty.clear()
            new = f"{self._constant(empty)}.copy()"
        name = self._define(value, new)  # before its items, which may lead back to it
        self.lines.append(f"{self._constant(refill)}({name}, {self._contents(value)})")
        return name

    def _instance(self, value: object) -> str:
        kind: Any = type(value)
        is_made = id(value) in self._recording.strangers.made or kind is types.SimpleNamespace
        is_made = is_made or is_dataclass_instance(value) or bool(tensors_in([value]))
        is_ordinary = kind is types.SimpleNamespace or kind.__new__ is object.__new__
        if not (is_made and is_ordinary):
            self._refuse(f"a {kind.__name__}")
        name = self._define(value, f"{self._constant(kind.__new__)}({self._constant(kind)})")
        for key, item in stored_attributes(value).items():
            parts = f"{name}, {self._constant(key)}, {self._text(item)}"
            self.lines.append(f"{self._constant(object.__setattr__)}({parts})")
        return name

    def _array(self, x: Tensor) -> str:
        if x._dressing:
            self._refuse("a pandas object of traced values")
        if x._form is not Form.ARRAY:
            scalar = f"{self._constant(x.dtype.type)}({self._computed(x._node)})"
            return f"{scalar}.item()" if x._form is Form.PYTHON else scalar
        if not is_fixed_view(x):
            return f"{self._constant(np.asarray)}({self._computed(x._node)})"
        storage = x._storage
        if storage not in self._memory:
            whole = f"{self._constant(np.asarray)}({self._computed(storage.read())})"
            self._memory[storage] = self._define(storage, whole)
        return self._memory[storage] + "".join(map(self._view, x._views))

    def _view(self, view: Any) -> str:
        if isinstance(view, IndexView):
            return f"[{self._constant((*numpy_key(view.key, []), ...))}]"
        if isinstance(view, TransposeView):
            return f".transpose({view.axes})"
        return f".reshape({view.shape})"

    def _computed(self, node: Node) -> str:
        self.nodes.append(node)
        return f"values[{len(self.nodes) - 1}]"

    def _pickled(self, value: object) -> str:
        """A library's object, from which each call makes its own."""
        what = f"a {type(value).__name__}"

        def check(part: object) -> None:
            if package_of(part) == "gradsmith" or is_read_by_attribute(part):
                self._refuse(what)

        file = io.BytesIO()
        pickler: Any = type("Pickler", (pickle.Pickler,), {"persistent_id": staticmethod(check)})
        try:
            pickler(file).dump(value)
        except (pickle.PicklingError, AttributeError, TypeError):
            self._refuse(what)
        return self._constant(file.getvalue())

    def _refuse(self, what: str) -> NoReturn:
        raise TraceError(
            f"the function stores {what} in {self._label}, which a compiled function cannot make "
            "anew on each call; store numbers and arrays, alone or in containers and plain objects"
        )
