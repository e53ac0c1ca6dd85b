"""What a trace has changed outside itself.

Attributes and variables are really set while tracing, so that all code sees them, and are put back
when it ends. Lists, dicts and sets are changed as copies. `write_back` turns the changes into code.
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from gradsmith.capture.outside.freezing import Freezer
from gradsmith.capture.outside.guards import Guards, Path
from gradsmith.capture.outside.libraries import is_read_by_attribute, is_users_class
from gradsmith.capture.outside.objects import contents_of, is_constant, parts_of, same_objects
from gradsmith.capture.outside.places import ABSENT, OutsidePlace, store
from gradsmith.symbolic.errors import TraceError
from gradsmith.symbolic.tracer.scope import Scope, current_scope

Key = tuple[int, str]
UNWRITTEN = object()


class Binding:
    """A place that the trace has set. Subscripting it reads and sets it, whatever the key."""

    def __init__(
        self, writes: Writes, place: OutsidePlace, owner: object, read: Callable[[], object]
    ) -> None:
        self.place, self.owner = place, owner
        self.original = place.load()
        self.held_only_constants = True
        self._writes, self._read = writes, read

    def __getitem__(self, _: object) -> object:
        try:
            return self._read()
        except (AttributeError, NameError):
            _refuse_on_some_paths(f"gives {self.place.label} its first value")

    def __setitem__(self, _: object, value: object) -> None:
        self._writes.assign(self, value)


class Copy(NamedTuple):
    """The stand-in of an outside list, dict or set. That of a log holds only the new items."""

    container: Any
    initial: Any  # a copy of it as it was made
    original: object  # None if it cannot be changed
    path: Path
    label: str
    is_log: bool = False

    @property
    def has_changed(self) -> bool:
        return not same_objects(contents_of(self.container), contents_of(self.initial))


class Checkpoint(NamedTuple):
    values: dict[Key, object]
    containers: dict[int, Any]
    repeated: str | None


def _refuse_on_some_paths(action: str) -> NoReturn:
    raise TraceError(
        f"a branch or loop that depends on traced values {action}, which outlives the call; do "
        "that before or after it"
    )


class Writes:
    """The journal of one trace."""

    def __init__(self, guards: Guards) -> None:
        self.bindings: dict[Key, Binding] = {}
        self.values: dict[Key, object] = {}  # what the places that are set hold now
        self.copies: dict[int, Copy] = {}
        self.touched: dict[int, Copy] = {}  # the copies that traced code has set about changing
        self.repeated: str | None = None  # something changed by code that runs any number of times
        # By id: copies of outside objects whose changes would not reach them, with their labels.
        self.detached: dict[int, tuple[object, str]] = {}
        self._guards = guards
        self._sealed: set[int] = set()
        self._first_reads: dict[Key, object] = {}
        self._holders: dict[str, dict[Path, int]] = collections.defaultdict(dict)  # by name

    def __bool__(self) -> bool:
        return bool(self.values or self.touched)

    def read(self, place: OutsidePlace) -> object:
        """What the trace has put in a place, or UNWRITTEN."""
        self._holders[place.name][place.path] = id(place.holder)
        return self.values.get(place.key, UNWRITTEN)

    def read_attribute(self, owner: object, place: OutsidePlace) -> object:
        """`read`, for an attribute that may come from a class."""
        value, name = self.read(place), place.name
        if value is not UNWRITTEN or not self.values:
            return value
        bases = (owner if isinstance(owner, type) else type(owner)).__mro__
        if not any((id(base), name) in self.values for base in bases):
            return UNWRITTEN
        is_own = place.load() is not ABSENT
        if isinstance(place.holder, dict):
            self._guards.require(f"({{}} in {place.path}) is {is_own}", name)
        for base in () if is_own else filter(is_users_class, bases):
            if name in vars(base):
                return self.values.get((id(base), name), UNWRITTEN)
            self._guards.require("{} not in vars({})", name, base)
        return UNWRITTEN

    def names_set_on(self, owner: object) -> set[str]:
        return {key[1] for key in self.values if self.bindings[key].owner is owner}

    def has_set_attribute_of(self, owner: object, name: str | None = None) -> bool:
        names = self.names_set_on(owner)
        return bool(names) if name is None else name in names

    def note_read(self, place: OutsidePlace, stand_in: object) -> None:
        self._first_reads[place.key] = stand_in

    def binding(self, place: OutsidePlace, owner: object, read: Callable[[], object]) -> Binding:
        """The record of a place that is about to be set. `read` reads it as traced code does."""
        if id(owner) in self._sealed:
            raise TraceError(
                f"the function sets {place.label} after it has used the object's __dict__; read "
                "and set the attributes by name"
            )
        self.read(place)
        return self.bindings.setdefault(place.key, Binding(self, place, owner, read))

    def sealed(self, owner: object, attributes: dict[str, object], label: str) -> object:
        """A copy for `vars(owner)` once some have been set. Neither may change from here on."""
        self._sealed.add(id(owner))
        self.copies[id(attributes)] = Copy(attributes, dict(attributes), None, "", f"vars({label})")
        return attributes

    def assign(self, binding: Binding, value: object) -> None:
        place = binding.place
        store(place.holder, place.name, value)
        binding.held_only_constants &= value is ABSENT or is_constant(value)
        self.values[place.key] = value
        self._note_change(place.label)

    def touch(self, container: object) -> None:
        found = self.touched[id(container)] = self.copies[id(container)]
        self._note_change(found.label)

    def _note_change(self, label: str) -> None:
        scope: Scope | None = current_scope()
        if scope and not all(each.runs_once for each in scope.outwards()):
            self.repeated = label

    def _initial(self, key: Key) -> object:
        """What traced code got from a place before setting it; UNWRITTEN if it did not look."""
        if self.bindings[key].original is ABSENT:
            return UNWRITTEN
        return self._first_reads.get(key, UNWRITTEN)

    def checkpoint(self) -> Checkpoint:
        containers = {i: copy.copy(x.container) for i, x in self.touched.items()}
        return Checkpoint(dict(self.values), containers, self.repeated)

    def changed_bindings(self, since: Checkpoint | None = None) -> list[Binding]:
        """Those that hold something else than they did then, or at the start."""
        before = since.values if since else {}
        return [
            self.bindings[key]
            for key, value in self.values.items()
            if value is not before.get(key, self._initial(key))
        ]

    def changed_copies(self, since: Checkpoint) -> Iterator[tuple[Copy, Any]]:
        """Each copy that has changed, with its contents at that time."""
        for i, found in self.touched.items():
            before = since.containers.get(i, found.initial)
            if not same_objects(contents_of(found.container), contents_of(before)):
                yield found, before

    def changed_labels(self, since: Checkpoint) -> list[str]:
        labels = [binding.place.label for binding in self.changed_bindings(since)]
        return labels + [found.label for found, _ in self.changed_copies(since)]

    def changed_items(self, since: Checkpoint) -> Iterator[tuple[Any, object]]:
        """The holder and key of each value that a branch or loop has to hand on."""
        for binding in self.changed_bindings(since):
            if self.values[binding.place.key] is ABSENT:
                _refuse_on_some_paths(f"deletes {binding.place.label}")
            yield binding, binding.place.label
        for found, before in self.changed_copies(since):
            now = found.container
            if isinstance(now, list) and len(now) == len(before):
                keys: Iterable[object] = range(len(now))
            elif isinstance(now, dict) and list(now) == list(before):
                keys = list(now)
            else:
                _refuse_on_some_paths(f"adds to {found.label}, or takes from it")
            yield from ((now, key) for key in keys if now[key] is not before[key])

    def roll_back(self, to: Checkpoint) -> None:
        for key, binding in self.bindings.items():
            if self.values.get(key, UNWRITTEN) is not to.values.get(key, UNWRITTEN):
                place = binding.place
                store(place.holder, place.name, to.values.get(key, binding.original))
        for found, before in list(self.changed_copies(to)):
            refill(found.container, before)
        self.values, self.repeated = dict(to.values), to.repeated

    def undo(self) -> None:
        """Leave every outside place as it was before the trace."""
        for binding in self.bindings.values():
            store(binding.place.holder, binding.place.name, binding.original)

    def held(self) -> list[object]:
        """All that the changed places and containers hold."""
        held = list(self.values.values())
        return held + [x for found in self.touched.values() for x in contents_of(found.container)]

    def counters(self, ints: Collection[str]) -> set[str]:
        """Those of the labels of outside ints whose places the call changes."""
        labels = {binding.place.label for binding in self.changed_bindings()}
        for found in self.touched.values():
            now, before = parts_of(found.container), parts_of(found.initial)
            changed = [key for key in before if key in now and now[key] is not before[key]]
            labels.update(f"{found.label}[{key!r}]" for key in changed)
        return labels.intersection(ints)

    def logs(self) -> set[str]:
        """The labels of the lists that the call may be adding to."""
        return {
            x.label
            for x in self.touched.values()
            if type(x.original) is collections.deque
            or (type(x.original) is list and len(x.container) > len(x.initial))
        }

    def unrepeatable(self, freezer: Freezer) -> str | None:
        """The label of a change that cannot be made after each call, if there is one."""
        # Frozen code reads the original of a copy, in which the change is missing.
        frozen = {id(x) for x, _ in freezer.objects()}
        instances = [x for x, _ in freezer.objects() if is_read_by_attribute(x)]
        frozen |= {id(vars(x)) for x in instances if type(x).__dictoffset__}
        for i, found in self.copies.items():
            is_globals = isinstance(found.original, dict) and "__builtins__" in found.original
            is_seen = i in self.touched and found.original is not None and not is_globals
            if found.has_changed and (not is_seen or id(found.original) in frozen):
                return found.label
        for binding in self.bindings.values():
            if not binding.held_only_constants and freezer.may_read(binding.place, binding.owner):
                return f"{binding.place.label} (which a library or code without source may read)"
        return None

    def guard_aliasing(self, outside: Sequence[tuple[object, Path]]) -> None:
        """Require that what was changed be reached by the same paths, and by no others."""
        for name in {name: None for _, name in self.bindings}:
            require_same_aliasing(self._guards, self._holders[name].items())
        changed = [found.original for found in self.touched.values()]
        changed += [x.owner for x in self.bindings.values() if is_read_by_attribute(x.owner)]
        for kind in dict.fromkeys(map(type, changed)):
            alike = [(path, id(value)) for value, path in outside if type(value) is kind]
            require_same_aliasing(self._guards, alike)


def require_same_aliasing(guards: Guards, objects: Iterable[tuple[Path, int]]) -> None:
    """Guard which of these paths, each given with an id, lead to one object."""
    firsts: dict[int, Path] = {}
    for path, identity in objects:
        if firsts.setdefault(identity, path) != path:
            guards.require(f"{path} is {firsts[identity]}")
    paths = list(firsts.values())
    if len(paths) == 2:
        guards.require(" is not ".join(paths))
    elif len(paths) > 2:
        ids = ", ".join(f"id({path})" for path in paths)
        guards.require(f"len({{{{{ids}}}}}) == {len(paths)}")


def refill(container: Any, contents: Collection[Any]) -> None:
    """Give a list, deque, set or dict these contents."""
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(contents)
