"""The op with which a pass takes apart values that it stacked itself."""

from __future__ import annotations

from gradsmith.symbolic.ir.op import Moves, Op
from gradsmith.symbolic.ops.indexing import index, selected

# An `index` whose VJP marks nothing as discarded. It exists only while one gradient is built.
pick = Op("pick", selected, index.kernel, moves=Moves.VIEW)
