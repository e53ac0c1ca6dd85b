"""The default back end: a lowered graph as readable NumPy source.

Start at `emitter.py`: `blocking` splits huge arrays, `builder` and the `emit_` handlers write
`steps`, `memory_plan` chooses which run in place, and `printer` makes them lines.
"""

from gradsmith.backends.numpy.cost_model import cost
from gradsmith.backends.numpy.emitter import emit

__all__ = ["cost", "emit"]
