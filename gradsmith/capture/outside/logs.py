"""The stand-in for an outside list that a function adds to, whatever it holds already."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from gradsmith.symbolic.tracer.tensor import Tensor
from gradsmith.symbolic.tracer.traced_ints import RealIntNeeded, decided_by_ints
from gradsmith.symbolic.trees import register_node


class Log:
    """Can be added to, measured and read from its end, and so lets `original` grow between calls.

    It is tried as a changing int is: any other use gives up the trace, which then starts again
    with a copy of the list. `read_length` and `read_item` read the original as traced code does.
    """

    __slots__ = ("_read_item", "_read_length", "added", "label", "original")

    def __init__(
        self,
        original: Sequence[object],
        label: str,
        read_length: Callable[[], Tensor],
        read_item: Callable[[int], object],
    ) -> None:
        self.original, self.label = original, label
        self.added: list[object] = []
        self._read_length, self._read_item = read_length, read_item

    def give_up(self, *_: object) -> NoReturn:
        raise RealIntNeeded([self.label], always=True)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.original)

    def length(self) -> Tensor:
        if type(self.original) is not list:  # a deque may drop items
            self.give_up()
        return self._read_length() + len(self.added)

    def __bool__(self) -> bool:
        return bool(self.added) or bool(decided_by_ints(self.length() > 0))

    def __getitem__(self, key: object) -> object:
        if type(key) is not int or key >= 0 or type(self.original) is not list:
            self.give_up()
        earlier = key + len(self.added)
        return self.added[key] if earlier >= 0 else self._read_item(earlier)

    def __getattr__(self, name: str) -> object:
        if name in ("append", "extend"):
            return getattr(self.added, name)
        if hasattr(self.original, name) or name.startswith("__array"):
            self.give_up()
        raise AttributeError(name)

    __len__ = __iter__ = __reversed__ = __contains__ = __setitem__ = __delitem__ = give_up
    __eq__ = __ne__ = __repr__ = __reduce_ex__ = give_up


register_node(Log, Log.give_up, Log.give_up)
