"""Derivatives that are right for the code as written, and probably not what its author means."""

from __future__ import annotations

import dataclasses
import dis
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gradsmith.capture.comparisons import Influence, Part, closing_in
from gradsmith.symbolic.errors import Concern, Location, user_location
from gradsmith.symbolic.ir.node import Node
from gradsmith.symbolic.ir.types import carries_gradient
from gradsmith.symbolic.tracer.paths import Comparison
from gradsmith.symbolic.tracer.tensor import Tensor
from gradsmith.symbolic.trees import OPENED, Structure, flatten_tree, is_record

# Where each attribute was last set, by its owner's id and its name.
Assignments = Mapping[tuple[int, str], Location | None]
Lengths = list[tuple[list[object], int]]


class Source(NamedTuple):
    """A float leaf that a derivative is taken for."""

    label: str
    derived: Concern | None  # what to say if it gets a gradient


def sources_in(structure: Structure, floats: Iterator[bool], label: str) -> list[Source]:
    """The float leaves of an argument. `floats` tells for each leaf whether it is one."""
    if structure.kind is None:
        return [Source(label, None)] if next(floats) else []
    keys = structure.keys or range(len(structure.children))
    has_fields = dataclasses.is_dataclass(structure.kind) or hasattr(structure.kind, "_fields")
    is_named = has_fields or structure.static == OPENED
    found = {
        key: sources_in(child, floats, f"{label}.{key}" if is_named else f"{label}[{key!r}]")
        for key, child in zip(keys, structure.children, strict=True)
    }
    if dataclasses.is_dataclass(structure.kind) and hasattr(structure.kind, "__post_init__"):
        given = {field.name for field in dataclasses.fields(structure.kind) if field.init}
        # Without a float field there is nothing that the gradient could have been meant for.
        for key in found.keys() - given if any(found.get(name) for name in given) else ():
            concern = _set_by_post_init(structure.kind, str(key))
            found[key] = [source._replace(derived=concern) for source in found[key]]
    return [source for sources in found.values() for source in sources]


def _set_by_post_init(kind: Any, name: str) -> Concern:
    location = user_location()
    code = getattr(kind.__post_init__, "__code__", None)
    if code is not None:
        uses = [x for x in dis.get_instructions(code) if x.argval == name and x.positions]
        line = uses[0].positions.lineno if uses and uses[0].positions else None
        location = Location(code.co_filename, line or code.co_firstlineno)
    return Concern(
        f"a gradient lands on {kind.__name__}.{name}, which __post_init__ sets, and does not pass "
        f"on to the fields that it was computed from; make `{name}` a property or a "
        "cached_property, or pass it to __init__ if it is a parameter of its own",
        location,
    )


def misplaced_gradients(
    sources: Mapping[Node, Source], targets: Sequence[Node], differentiated: Sequence[Node]
) -> Iterator[Concern]:
    """What is doubtful about the derivatives of `targets`.

    `differentiated` are the points at which they take derivatives themselves. A slope that is
    piecewise constant depends on such a point through comparisons alone, and rightly so.
    """
    targets = [target for target in targets if carries_gradient(target.type)]
    influence = Influence(list(sources), [*targets, *differentiated])
    reached = influence.differentiable_in(targets)
    yield from (x.derived for node, x in sources.items() if x.derived and node in reached)
    for target in targets:
        for part, location in influence.searches(target, differentiated).items():
            yield Concern(
                f"{_label(sources, part)} steers a loop only through comparisons, "
                "as in bisection, so the derivative misses how the loop's result moves with it; "
                "return gs.implicit(residual, result), where residual(result) is 0; if no "
                "derivative is meant, wrap the result in gs.stop_gradient",
                location or user_location(),
            )


def followed_searches(
    sources: Mapping[Node, Source], results: Sequence[Node], comparisons: Iterable[Comparison]
) -> Iterator[Concern]:
    """Searches that left no trace in `results`, since their tests were followed."""
    for location, sides in closing_in(comparisons).items():
        influence = Influence(list(sources), [*results, *sides])
        for part in influence.only_in(sides, results):
            yield Concern(
                f"{_label(sources, part)} steers a search only through comparisons, as in "
                "bisection, so the derivative misses how the result moves with it; return "
                "gs.implicit(residual, result), where residual(result) is 0; if no derivative is "
                "meant, wrap what the search is given in gs.stop_gradient",
                location or user_location(),
            )


def _label(sources: Mapping[Node, Source], part: Part) -> str:
    return sources[part.source].label + (str(list(part.element)) if part.element else "")


def attributes_in(tree: object) -> dict[tuple[int, str], tuple[object, list[object]]]:
    """For each attribute of the records in `tree`, its owner and its leaves."""
    found = {}
    waiting: list[Any] = [tree]
    while waiting:
        item = waiting.pop()
        if is_record(item):
            for name in flatten_tree(item)[1].keys:
                found[id(item), name] = item, flatten_tree(getattr(item, name))[0]
                waiting.append(getattr(item, name))
        elif isinstance(item, tuple | list | dict):
            waiting += item.values() if isinstance(item, dict) else item
    return found


def lists_in(tree: object) -> Lengths:
    """The lists in `tree`, outside its records, each with its present length."""
    if not isinstance(tree, tuple | list | dict):
        return []
    items = tree.values() if isinstance(tree, dict) else tree
    own = [(tree, len(tree))] if isinstance(tree, list) else []
    return own + [found for item in items for found in lists_in(item)]


def dropped_appends(before: Lengths, result: object) -> Iterator[Concern]:
    """Whether a function added to its copy of a list among the arguments, and did not return it."""
    returned = {id(found) for found, _ in lists_in(result)}
    if any(len(found) > length and id(found) not in returned for found, length in before):
        yield Concern(
            "the function adds to a list that it was passed, but a derivative works on a copy of "
            "its arguments, so the caller's list stays as it was; keep the list in an object, a "
            "closure or a global, or add to a .copy()",
            user_location(),
        )


def dropped_updates(
    before: Mapping[tuple[int, str], tuple[object, list[object]]],
    assignments: Assignments,
    returned: Collection[object],
) -> Iterator[Concern]:
    """The attributes that a function set on its copies of the arguments, and did not return."""
    kept = {_identity(leaf) for leaf in returned}
    owners = {id(owner): owner for owner, _ in before.values()}
    for owner in owners.values():
        for name in flatten_tree(owner)[1].keys:
            key = id(owner), name
            value = getattr(owner, name)
            new = flatten_tree(value)[0]
            if key in before and [*map(id, new)] == [*map(id, before[key][1])]:
                # `owner.name += x` writes into an array, and sets the attribute to that array.
                storage = value._storage if isinstance(value, Tensor) else None
                if not (key in assignments and storage and storage.node is not storage.initial):
                    continue
            elif key not in assignments and is_record(value):
                continue  # one of its own attributes changed
            if not kept.issuperset(map(_identity, new)):
                yield Concern(
                    f"the function sets {type(owner).__name__}.{name}, but a derivative works on "
                    "a copy of its arguments, so the caller's object keeps the old value; return "
                    "the new one (with has_aux=True beside a gradient), or use a local variable",
                    assignments.get(key) or user_location(),
                )


def _identity(leaf: object) -> object:
    return leaf._storage.node if isinstance(leaf, Tensor) else id(leaf)
