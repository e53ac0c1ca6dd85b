"""The default back end: a lowered graph as readable NumPy source."""

from gradsmith.backends.numpy.costs import cost
from gradsmith.backends.numpy.emitter import emit

__all__ = ["cost", "emit"]
