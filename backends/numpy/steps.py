"""Code between the graph and its text: blocks of steps on values that have no names yet."""

from __future__ import annotations

import dataclasses
import enum
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsmith.symbolic.errors import Location
from gradsmith.symbolic.ir.dims import Shape, is_static
from gradsmith.symbolic.ir.notes import BLANK, Note, Place

# How a value stands in the text of a step. No `repr` holds this character.
MENTION = re.compile("\0(\\d+)\0")
INT64 = -(2**63), 2**63 - 1
COUNT = 0, 2**48  # no axis is longer, and no loop gets further


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Value:
    """An array, a scalar or a tape. Formatting it gives its mention."""

    number: int
    block: Block
    dtype: Any  # None for a tape
    shape: Shape = ()
    name: str | None = None  # or the text of a literal
    note: Note = BLANK  # what it would like to be called
    literal: np.generic | None = None  # what it equals, if that is known
    weak: bool = False  # it may be a Python number
    bounds: tuple[int, int] = INT64  # the least and greatest that an int64 scalar can be
    finite: bool = False
    contiguous: bool = True  # a guess that steers speed alone, since arguments have any strides
    bases: tuple[Value, ...] = ()  # the arrays that it may be a view of
    whole: bool = False  # it is its one base under another shape
    # Set by memory planning.
    roots: tuple[Value, ...] = ()  # the arrays of our own whose memory it may use
    buffer: Buffer | None = None
    replaces: Value | None = None  # the dead array whose memory and name it takes over

    def __repr__(self) -> str:
        return f"\0{self.number}\0"

    @property
    def nbytes(self) -> int | None:
        """None where the shape is known only at run time."""
        return math.prod(self.shape) * self.dtype.itemsize if is_static(self.shape) else None

    @property
    def is_zero(self) -> bool:
        """Whether it is known to be zero, and not -0.0."""
        return self.literal is not None and not any(self.literal.tobytes())

    @property
    def owner(self) -> Value:
        """The array that this is a reshape of."""
        value = self
        while value.whole:
            value = value.bases[0]
        return value


class Kind(enum.Enum):
    EXPRESSION = enum.auto()  # gives its one result
    OWN = enum.auto()  # gives an array that may be written to: a dead one itself, or else a copy
    STATEMENT = enum.auto()  # assigns its results itself, if it has any
    CHECK = enum.auto()  # a statement that nothing may move past
    BRANCH = enum.auto()  # runs one of its bodies, whose ends become the results
    LOOP = enum.auto()  # `takes` start the body's parameters, and its ends renew them


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    kind: Kind
    results: list[Value]
    text: str
    reads: list[Value]
    origin: Location | None
    place: Place | None  # unlike `origin`, never one from an earlier compilation
    call: str | None = None  # a call that takes `out` and returns it, without its last bracket
    into: str | None = None  # a statement to use instead when the result has memory already
    # Operands whose memory the result may have, each with the statement for that.
    reuses: dict[Value, str] = dataclasses.field(default_factory=dict)
    # Owned arrays that are updated in place: the k-th becomes the k-th result.
    takes: list[Value] = dataclasses.field(default_factory=list)
    keeps: Sequence[Value] = ()  # owned arrays that outlive the step, unseen
    bodies: list[Block] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False, slots=True)
class Block:
    parent: Block | None
    header: str = ""
    repeats: bool = False
    parameters: list[Value] = dataclasses.field(default_factory=list)
    steps: list[Step] = dataclasses.field(default_factory=list)
    ends: list[Value] = dataclasses.field(default_factory=list)  # its arrays come from OWN steps
    shared: dict[str, Value] = dataclasses.field(default_factory=dict)  # by their text


@dataclasses.dataclass(eq=False, slots=True)
class Buffer:
    """Memory that a chain of arrays holds in turn."""

    first: Value
    escapes: bool  # it must be allocated anew, since no workspace can lend it
    end: int = 0  # the last step that needs it, in the block of `first`
    slot: int | None = None


def is_weakable(dtype: np.dtype) -> bool:
    """Whether a Python number stands for a scalar of this dtype without loss."""
    return dtype in (np.float64, np.int64, np.bool_)
