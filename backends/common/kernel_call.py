"""The op by which another back end hands its compiled kernels to the NumPy emitter."""

from __future__ import annotations

from gradsmith.symbolic.ir.op import Op
from gradsmith.symbolic.ir.types import TupleType

# Stands for `results = function(*operands, *sizes, *buffers)`, where `function` names something
# in the generated module that returns a tuple of the given `types`.
#
# Array operands arrive C-contiguous, and are only read. For each result position in `buffers` the
# call gets an uninitialised array to fill. Other array results are new, and scalars may be Python
# numbers.
native = Op("native", lambda *operands, types, **_: TupleType(types), foldable=False)
