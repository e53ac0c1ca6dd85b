"""What one compilation reads from outside its arguments, and the stand-ins that it gets for it.

Arrays and floats become inputs. Containers are copied, with stand-ins inside. Objects are handed
over as they are, and watched as their attributes are read. Everything else is guarded. What the
trace changes is in its `writes`.

An object is outside unless the trace made it. Most have a path by which they were read, or by which
frozen code can reach them; `strangers` finds the rest.
"""

from __future__ import annotations

import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import math
import types
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gradsmith.capture.outside import generators
from gradsmith.capture.outside.freezing import Freezer
from gradsmith.capture.outside.guards import SUBJECT, Guards, Path, Reader
from gradsmith.capture.outside.known_values import Input, KnownValues
from gradsmith.capture.outside.libraries import (
    is_cached_function,
    is_our_function,
    is_read_by_attribute,
    is_sparse,
    is_stateful,
    is_users_class,
    is_users_function,
    is_users_module,
    package_of,
    stateful_use,
)
from gradsmith.capture.outside.logs import Log
from gradsmith.capture.outside.objects import (
    PLAIN,
    bound_instance,
    filled_cells,
    instance_dict,
    is_constant,
    is_container,
    is_numeric_array,
    proxied,
    public_attributes,
    rebuilt,
)
from gradsmith.capture.outside.places import ABSENT, OutsidePlace
from gradsmith.capture.outside.strangers import Strangers
from gradsmith.capture.outside.writes import UNWRITTEN, Copy, Writes
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.ir.leaves import new_variable
from gradsmith.symbolic.ir.types import Number, TensorType
from gradsmith.symbolic.scipy_api.scipy_sparse import SparseMatrix
from gradsmith.symbolic.scipy_api.sparse_storage import stored_arrays
from gradsmith.symbolic.tracer.scope import current_scope
from gradsmith.symbolic.tracer.tensor import Form, Tensor
from gradsmith.symbolic.trees import stored_attributes

_KNOWN_BY_IDENTITY = (type, types.ModuleType, Tensor, contextvars.ContextVar)
_PARTS_OF_CLASSES = (enum.Enum, dataclasses.Field)  # outside, as their classes are
_TRACED_FORMATS = ("csr", "csc", "coo", "dia")
_NEVER_CHANGE = (math.pi, math.e, math.inf, -math.inf)
_MOST_FLOATS_READ = 64  # a longer list of numbers is cheaper to compare than to pass one by one

_CURRENT: contextvars.ContextVar[Recording] = contextvars.ContextVar("recording")


def current_recording() -> Recording:
    """The recording of the compilation under way, or else one that watches nothing."""
    return _CURRENT.get(None) or _Unwatched(None)


class Origin(NamedTuple):
    path: Path
    label: str  # as the user wrote it


def refuse_change(what: str) -> NoReturn:
    raise TraceError(
        f"the function changes {what}, which outlives the call, in a way that a compiled function "
        "cannot repeat; return the new value (with has_aux=True beside a gradient) instead"
    )


class Unusable:
    """Stands for an outside iterator or random generator: it may be passed on, but not used."""

    def __init__(self, value: object, label: str) -> None:
        self._error = functools.partial(stateful_use, value, label)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise self._error()

    __iter__ = __next__ = __getitem__ = __call__


class Recording:
    """Open while the outermost compilation traces `subject`: a function, or it and some objects.

    `ints` has the outside ints that were read, by label. Those in `changing` become inputs,
    and the lists in it become logs.
    """

    is_watching = True

    def __init__(self, subject: object, changing: Collection[str] = ()) -> None:
        self.ints: dict[str, int] = {}
        self._changing = changing
        self.inputs: list[Input] = []
        self.generators: list[generators.TracedGenerator] = []
        self.guards = Guards()
        self.converted: dict[int, types.FunctionType] = {}
        self.indexes: list[Any] = []  # the distinct axes of the pandas objects met so far
        self.strangers = Strangers()
        self.context = contextvars.copy_context()
        self.cached_calls: dict[int, dict[str, Path]] = {}  # by function, and then by arguments
        self._subject = subject
        self._scope = current_scope()
        self.freezer = Freezer(self.guards)
        self.writes = Writes(self.guards)
        self._kept: list[object] = []  # so that the ids below stay taken
        self._origins: dict[int, Origin] = {}
        self._stand_ins: dict[int, Any] = {}
        self._read: dict[Path, Any] = {}
        self._known = KnownValues(self.guards)
        self._waiting: list[tuple[object, Callable[[Path], None]]] = []
        self._reader: Reader | None = None

    def __enter__(self) -> Recording:
        if isinstance(self._subject, tuple):
            for i, value in enumerate(self._subject):
                self.adopt(value, Origin(self.guards.item(SUBJECT, i), type(value).__name__))
        else:
            self.adopt(self._subject, Origin(SUBJECT, "self"))
        if self._scope is not None:
            self._scope.root.find_value = self._known.find_value
        self._token = _CURRENT.set(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _CURRENT.reset(self._token)
        self.writes.undo()
        is_changed_unseen = self.freezer.originals.restore()
        if kind is not None:
            return
        for generator in self.generators:
            generator.refuse_bypass()
        if is_changed_unseen:
            refuse_change("a Python object outside itself")
        self._freeze_strangers()
        self.freezer.finish()
        if label := self.writes.unrepeatable(self.freezer):
            refuse_change(label)
        others = [(x, self._origins[id(x)].path) for x in self._kept]
        self.writes.guard_aliasing([*others, *self.freezer.objects()])
        for item in self.written_inputs():
            if self.freezer.has_seen(item.value):
                raise TraceError(
                    f"the function writes into {item.name}, which code without source or a "
                    "library also reads; pass it as an argument"
                )
        self._reader = self.guards.reader([item.path for item in self.inputs])
        if self._reader(self._subject) is None:
            refuse_change("a Python object outside itself")

    def _freeze_strangers(self) -> None:
        self.freezer.catch_up()
        for instance in list(self.strangers.changed.values()):
            if self.freezer.has_seen(instance):
                refuse_change(f"a {type(instance).__name__}")
        for instance in self.strangers.survivors():
            if not self.freezer.has_seen(instance):
                self.freezer.freeze(instance, self.guards.constant(instance))
        guarded = None
        while guarded != len(self.guards):  # each object found outside may lead to more
            guarded = len(self.guards)
            self._guard_late_reads()

    def _guard_late_reads(self) -> None:
        """Guard what was read from libraries' objects before they were known to be outside."""
        guards, freezer = self.guards, self.freezer
        freezer.catch_up()
        for instance, name in self.strangers.surviving_attributes():
            value = vars(instance).get(name, self)
            is_outside = freezer.has_seen(instance) or freezer.has_seen(value)
            if is_constant(value) or (is_outside and value is not self):
                freezer.freeze(value, guards.attribute(guards.constant(instance), name))
        for instance, guard in self._waiting:
            if freezer.has_seen(instance):
                guard(freezer.path_of(instance))

    def check_may_write(self, what: str) -> None:
        """A symbolic graph and a rule's body have no call after which a write could be made."""
        scope = current_scope()
        if not (scope and self._scope and scope.root is self._scope.root and self.is_watching):
            refuse_change(what)

    def changing_labels(self) -> set[str]:
        """The labels of the counters and logs: the ints and lists that each call changes."""
        return self.writes.counters(self.ints) | self.writes.logs()

    def paths_of_stand_ins(self) -> dict[int, Path]:
        return {id(stand_in): path for path, stand_in in self._read.items()}

    def is_open_in(self, context: contextvars.Context) -> bool:
        return context.get(_CURRENT) is self

    def reader(self) -> Reader | None:
        """From a subject to the inputs' values, or to None if it must be traced again."""
        return self._reader

    def written_inputs(self) -> list[Input]:
        return [x for x in self.inputs if x.tensor._storage.node is not x.variable]

    def origin(self, value: object) -> Origin | None:
        """Where an outside object was found; None for one made while tracing, or a stranger."""
        if id(value) not in self._origins:
            is_definition = is_users_class(value) or is_users_module(value)
            if is_definition or isinstance(value, _PARTS_OF_CLASSES):
                return self.fixed_origin(value)
            if self.freezer.has_seen(value) and not isinstance(value, Tensor):
                label = type(value).__name__
                self._register(value, Origin(self.freezer.path_of(value), label))
        return self._origins.get(id(value))

    def fixed_origin(self, value: object) -> Origin:
        """The origin of something known to be from outside, however it was reached."""
        if id(value) not in self._origins:
            label = getattr(value, "__name__", type(value).__name__)
            origin = Origin(self.guards.constant(value), label)
            self.adopt(value, origin)
            self._register(value, origin)
        return self._origins[id(value)]

    def is_watched(self, value: object) -> bool:
        """Whether an outside object's attributes are guarded one by one, as they are read."""
        is_users = is_users_class(value) or is_users_module(value) or is_users_function(value)
        return is_users or is_read_by_attribute(value)

    def stand_in(self, value: object) -> object:
        return self._stand_ins.get(id(value), value)

    def label_if_outliving(self, value: object) -> str | None:
        """The name of `value` if it is, or is a copy of, something from outside."""
        origin = self.origin(value)
        if origin is not None:
            return origin.label
        if type(value) is Log:
            return value.label
        found = self.writes.copies.get(id(value))
        return found.label if found else None

    def freeze(self, value: object) -> None:
        """Guard all that unconverted code can get from `value`."""
        origin = self.origin(value)
        if origin is not None:
            self.freezer.freeze(value, origin.path)
            return
        if is_users_class(type(value)):
            self.freeze(type(value))
        self.strangers.note_read(value)

    def if_outside(self, value: object, guard: Callable[[Path], None]) -> None:
        """Call `guard` with the path to `value`, now or once it proves to be outside."""
        origin = self.origin(value)
        if origin is None:
            self._waiting.append((value, guard))
        else:
            guard(origin.path)

    def pin(self, value: object) -> None:
        """Guard the identity of `value`, if it is from outside."""
        if id(value) in self._origins:
            self.guards.same_object(self._origins[id(value)].path, value)

    def adopt(self, value: Any, origin: Origin, *, only_indexed: bool = False) -> Any:
        """What traced code gets for an outside value."""
        path, scope = origin.path, current_scope()
        if scope and self._scope and scope.root is not self._scope.root:
            self.freezer.freeze(value, path)  # a rule's body, which can have no inputs of its own
            if isinstance(value, types.FunctionType | type | types.ModuleType):
                self._register(value, origin)
            return value
        if type(value) in weakref.ProxyTypes:
            path = self.guards.step(f"{{}}({path})", proxied)
            return self.adopt(proxied(value), origin._replace(path=path))
        if isinstance(value, enum.Enum):
            self.guards.same_object(path, value)
            return value
        is_changing = False
        is_integer = isinstance(value, np.integer) and not isinstance(value, np.timedelta64)
        if is_integer or (type(value) is int and abs(value) < 2**63):
            self.ints[origin.label] = int(value)
            is_changing = origin.label in self._changing
        if not is_changing and (value is None or isinstance(value, PLAIN)):
            self.freezer.freeze(value, path)
            return value
        if path in self._read:
            return self._read[path]
        if is_changing or isinstance(value, float | complex | np.inexact):
            self._read[path] = self._number(value, origin)
            return self._read[path]
        first = self._origins.get(id(value))
        if first is None:
            self._register(value, origin)
            self.guards.same_type(path, value)
        elif first.path != path:
            self.guards.require(f"{path} is {first.path}")
        if id(value) not in self._stand_ins:
            if only_indexed and is_container(value):
                return value
            self._stand_ins[id(value)] = value  # until it is finished, for one that holds itself
            self._stand_ins[id(value)] = self._new_stand_in(value, first or origin)
        self._read[path] = self._stand_ins[id(value)]
        return self._read[path]

    def adopt_attribute(
        self, owner: object, name: str, origin: Origin | None = None, *, only_indexed: bool = False
    ) -> Any:
        """What traced code gets for an attribute of an object that is known to be outside."""
        origin = origin or self.fixed_origin(owner)
        if not self.is_watched(owner):
            return self._adopt_attribute(owner, name, origin, only_indexed)
        place = OutsidePlace.of_attribute(owner, name, *origin)
        attributes = self.stand_in(place.holder)
        if isinstance(attributes, dict) and attributes is not place.holder:  # from `vars(owner)`
            if name in attributes:
                return attributes[name]
            if name in place.holder:
                raise AttributeError(f"{place.label} has been deleted")
        value = self.writes.read_attribute(owner, place)
        if value is ABSENT:
            raise AttributeError(f"{place.label} has been deleted")
        if value is UNWRITTEN:
            if name == "__dict__" and self.writes.has_set_attribute_of(owner):
                return self.writes.sealed(owner, self.adopt_attributes(owner), origin.label)
            value = self._adopt_attribute(owner, name, origin, only_indexed)
            self.writes.note_read(place, value)
        return value

    def adopt_attributes(self, owner: object, *, cached: bool = True) -> dict[str, object]:
        """What traced code gets for each attribute that an outside instance stores."""
        origin, attributes = self.fixed_origin(owner), stored_attributes(owner, cached=cached)
        if hasattr(owner, "__dict__") and self.stand_in(vars(owner)) is not vars(owner):
            attributes = {**attributes, **self.adopt_attribute(owner, "__dict__")}
        else:
            ignored = self.writes.names_set_on(owner)
            template = f"{{}}({origin.path}, cached={cached}).keys() - {{}} == {{}}"
            self.guards.require(template, stored_attributes, ignored, attributes.keys() - ignored)
        return {name: self.adopt_attribute(owner, name, origin) for name in attributes}

    def _adopt_attribute(self, owner: object, name: str, origin: Origin, only_indexed: bool) -> Any:
        try:
            value = getattr(owner, name)
        except AttributeError:
            self.guards.require(f"not hasattr({origin.path}, {{}})", name)
            raise
        found = Origin(self.guards.attribute(origin.path, name), f"{origin.label}.{name}")
        return self.adopt(value, found, only_indexed=only_indexed)

    def adopt_item(self, owner: Any, origin: Origin, key: object, **options: bool) -> object:
        if isinstance(owner, collections.defaultdict) and key not in owner:
            refuse_change(origin.label)  # a subclass; `access.item` copies any other
        try:
            value = owner[key]
        except LookupError:
            self.freeze(owner)
            raise
        found = Origin(self.guards.item(origin.path, key), f"{origin.label}[{key!r}]")
        return self.adopt(value, found, **options)

    def _register(self, value: object, origin: Origin) -> None:
        self._kept.append(value)
        self._origins.setdefault(id(value), origin)

    def _number(self, value: Number, origin: Origin) -> object:
        if value in _NEVER_CHANGE or type(value).__module__ not in ("builtins", "numpy"):
            self.freezer.freeze(value, origin.path)
            return value
        self.guards.same_type(origin.path, value)
        if type(value) is int:
            self.guards.require(f"abs({origin.path}) < 2**63")
        return self._input(value, origin)

    def _input(self, value: object, origin: Origin) -> Tensor:
        array = np.asarray(value)
        is_row_major = array.flags.c_contiguous
        form = Form.SCALAR if isinstance(value, np.generic) else Form.PYTHON
        if isinstance(value, np.ndarray):
            form = Form.ARRAY
            template = f"{origin.path}.shape == {{}} and {origin.path}.dtype == {{}}"
            self.guards.require(template, array.shape, array.dtype)
            if array.ndim > 1:
                self.guards.require(f"{origin.path}.flags.c_contiguous is {is_row_major}")
        node = new_variable(origin.label, TensorType(array.shape, array.dtype))
        tensor = Tensor(node, form, row_major=is_row_major)
        tensor._storage.writer = self._scope
        self.inputs.append(Input(origin.label, node, tensor, origin.path, value))
        self._known.unfrozen[node] = self.inputs[-1]
        return tensor

    def _new_stand_in(self, value: Any, origin: Origin) -> object:
        guards, path = self.guards, origin.path
        part = functools.partial(self.adopt_attribute, value, origin=origin)
        if type(value) in (np.ndarray, np.memmap) and is_numeric_array(value):
            plain = path if type(value) is np.ndarray else guards.step(f"{{}}({path})", np.asarray)
            return self._input(value, origin._replace(path=plain))
        if type(value) in (list, collections.deque) and origin.label in self._changing:
            return self._log(value, origin)
        if is_container(value) or type(value) is set or type(value) is frozenset:
            return self._copy(value, origin)
        if kind := generators.kind_of(value):
            guards.require(f"{{}}({path}) == {{}}", generators.kind_of, kind)
            make_state = functools.partial(self._generator_state, value, origin)
            self.generators.append(generators.stand_in(kind, make_state))
            return self.generators[-1]
        if is_stateful(value):
            return Unusable(value, origin.label)
        if is_users_function(value):
            guards.require(f"{path}.__code__ is {{0}} or {path}.__code__ == {{0}}", value.__code__)
        elif isinstance(value, types.MethodType):
            owner = origin.label.rpartition(".")[0] or origin.label
            bound = self.adopt(value.__self__, Origin(guards.attribute(path, "__self__"), owner))
            if isinstance(bound, Unusable):
                return bound
            if isinstance(bound, generators.TracedGenerator):
                return getattr(bound, part("__name__"))
            return types.MethodType(part("__func__"), bound)
        elif bound_instance(value) is not None:
            found = origin._replace(path=guards.attribute(path, "__self__"))
            return getattr(self.adopt(bound_instance(value), found), part("__name__"))
        elif isinstance(value, functools.partial):
            result = functools.partial(part("func"), *part("args"), **part("keywords"))
            vars(result).update({name: part(name) for name in public_attributes(value)})
            return result
        elif is_sparse(value) and value.ndim == 2 and value.format in _TRACED_FORMATS:
            return self._sparse(value, origin)
        elif isinstance(value, _KNOWN_BY_IDENTITY) or is_cached_function(value):
            guards.same_object(path, value)
        elif package_of(value) == "gradsmith" or is_our_function(value):
            self._adopt_wrapped(value, origin)
        elif not is_read_by_attribute(value) and type(value) is not weakref.ref:
            self.freezer.freeze(value, path)
        return value

    def _generator_state(self, generator: Any, origin: Origin) -> Tensor:
        """An input that is never frozen, since each call moves it on."""
        bits = generators.bit_generator_of
        for other in self.inputs:
            if isinstance(other.value, generators.GeneratorState):
                if bits(other.value.generator) is bits(generator):
                    raise TraceError("two random generators share a bit generator; use just one")
                distinct = f"{{0}}({other.path}.generator) is not {{0}}({origin.path})"
                self.guards.require(distinct, bits)
        state = generators.GeneratorState(generator)
        path = self.guards.step(f"{{}}({origin.path})", generators.GeneratorState)
        tensor = self._input(state, Origin(path, f"{origin.label}_state"))
        del self._known.unfrozen[self.inputs[-1].variable]
        return tensor

    def _copy(self, value: Collection[object], origin: Origin) -> Collection[object]:
        is_long = len(value) > _MOST_FLOATS_READ and {*map(type, value)} <= {int, float, str}
        result = value if isinstance(value, tuple) else copy.copy(value)
        if isinstance(value, dict | set | frozenset):
            # Keys are hashed, so they get no stand-ins, but objects among them are watched.
            for key, place in self.guards.same_keys(origin.path, value):
                self.adopt(key, Origin(place, type(key).__name__))
            if isinstance(result, collections.defaultdict):
                result.default_factory = self.adopt_attribute(value, "default_factory", origin)
            if isinstance(result, dict):
                for key in value:
                    result[key] = self.adopt_item(value, origin, key)
        elif is_long and isinstance(value, tuple):
            self.freezer.freeze(value, origin.path)
        elif is_long:
            listed = self.guards.step(f"list({origin.path})")
            self.guards.same_items(listed, list(value))
        else:
            self.guards.require(f"len({origin.path}) == {len(value)}")
            items = [self.adopt_item(value, origin, i) for i in range(len(value))]
            if isinstance(value, collections.deque):
                result = collections.deque(items, value.maxlen)
            else:
                result = rebuilt(value, items)
        if isinstance(value, collections.deque):
            self.guards.require(f"{origin.path}.maxlen == {value.maxlen}")
        if not isinstance(result, tuple | frozenset):
            self.writes.copies[id(result)] = Copy(result, copy.copy(result), value, *origin)
        return result

    def _log(self, value: list[object], origin: Origin) -> Log:
        @functools.cache
        def length() -> Tensor:
            return self._input(len(value), origin._replace(path=self.guards.step(length_text)))

        length_text = f"len({origin.path})"
        log = Log(value, origin.label, length, functools.partial(self.adopt_item, value, origin))
        self.writes.copies[id(log.added)] = Copy(log.added, [], value, *origin, is_log=True)
        return log

    def _sparse(self, matrix: Any, origin: Origin) -> object:
        self.guards.require(f"{origin.path}.shape == {{}}", matrix.shape)
        path = self.guards.step(f"{{}}({origin.path})", stored_arrays)
        places = ("row", "col") if matrix.format == "coo" else ("indices", "indptr")
        parts = iter(enumerate(("data", *places)))

        def read(array: object) -> Tensor:
            i, name = next(parts)
            return self._input(array, Origin(self.guards.item(path, i), f"{origin.label}.{name}"))

        return SparseMatrix.of(matrix, read)

    def _adopt_wrapped(self, wrapper: object, origin: Origin) -> None:
        """Watch the user's callables inside one of our own wrappers."""
        self.guards.same_object(origin.path, wrapper)
        if isinstance(wrapper, types.FunctionType):
            for i, part in filled_cells(wrapper):
                if callable(part):
                    self.adopt(part, origin._replace(path=self.guards.cell(origin.path, i)))
        elif callable(part := instance_dict(wrapper).get("_function")):
            self.adopt(part, origin._replace(path=self.guards.attribute(origin.path, "_function")))


class _Unwatched(Recording):
    """For a symbolic graph, and for converted code that outlives its trace: nothing is outside."""

    is_watching = False

    def origin(self, value: object) -> None:
        return None

    def adopt(self, value: object, origin: Origin, *, only_indexed: bool = False) -> object:
        return value
