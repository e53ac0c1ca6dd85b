"""The tensors that a trace has left in outside objects, and getting them out of an inner scope."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence

from gradsmith.capture.outside.libraries import is_read_by_attribute
from gradsmith.capture.outside.objects import contents_of
from gradsmith.capture.outside.recording import current_recording
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.dims import is_static, is_symbolic
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.tracer.scope import Scope, Storage, current_scope
from gradsmith.symbolic.tracer.tensor import Tensor, View
from gradsmith.symbolic.tracer.views import IndexView, ReshapeView, TransposeView
from gradsmith.symbolic.trees import stored_attributes


def tensors_in(values: Sequence[object]) -> list[Tensor]:
    """Those that `values` hold, directly or in containers and objects that the trace made."""
    recording = current_recording()
    stack, seen, found = list(values), set(), []
    while stack:
        value = stack.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            found.append(value)
        elif recording.label_if_outliving(value) is None:
            if isinstance(value, tuple | list | dict | collections.deque):
                stack += contents_of(value)
            if is_read_by_attribute(value):
                stack += stored_attributes(value).values()
    return found


def kept_tensors() -> list[Tensor]:
    return tensors_in(current_recording().writes.held())


def is_fixed_view(x: Tensor) -> bool:
    """Whether `x` is all of its memory, or the same slice or reshaping of it on every call."""
    is_known = not x._views or is_static(x._storage.node.type.shape)
    return is_known and all(map(_is_fixed, x._views))


def _is_fixed(view: View) -> bool:
    if isinstance(view, IndexView):
        return not view.indices and not is_symbolic(view.key)
    if isinstance(view, ReshapeView):
        return is_static(view.shape)
    return isinstance(view, TransposeView)


class KeptValues:
    """The kept tensors of `scope`, which is about to end. `nodes` are their contents."""

    def __init__(self, scope: Scope) -> None:
        kept = kept_tensors()
        for x in kept:
            if scope.owns(x._storage) and not is_fixed_view(x):
                x._storage, x._views = Storage(x._node), ()
        self._tensors = [x for x in kept if scope.owns(x._storage)]
        self._storages = list(dict.fromkeys(x._storage for x in self._tensors))
        self.nodes = [storage.read() for storage in self._storages]

    def move_out(self, nodes: Sequence[Node], originals: Mapping[Storage, Tensor]) -> None:
        """Give them these contents in the scope around. A private copy becomes its original."""
        for storage, node in zip(self._storages, nodes, strict=True):
            storage.node, storage.writer = node, current_scope()
        for x in self._tensors:
            original, x._seen = originals.get(x._storage), None
            if original is not None:
                x._storage, x._views = original._storage, original._views + x._views
            elif not x._views:
                x._type = x._storage.node.tensor_type


@contextlib.contextmanager
def refusing_writes(who: str, way_out: str) -> Iterator[None]:
    """Open round code that does not run exactly once. What it sets, it must set back."""
    writes = current_recording().writes
    before = writes.checkpoint()
    yield
    for label in writes.changed_labels(before):
        raise TraceError(f"{who} changes {label}, which outlives the call; {way_out}")
    writes.roll_back(before)
