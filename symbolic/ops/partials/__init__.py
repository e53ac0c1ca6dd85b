"""Kernels for the derivatives of special functions that have no closed form, or one that cancels.

Each is a function `(*operands, orders)` of flat float64 arrays, which gives the mixed partial
derivative with `orders[i]` differentiations in operand `i`. The op `partial_derivative` calls it.
Saved modules hold copies of these functions, so they use only NumPy, SciPy and each other.
"""
