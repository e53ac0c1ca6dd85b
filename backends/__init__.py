"""From a lowered graph to code: scheduling, memory, NumPy source, Numba kernels, Dask. Private."""
