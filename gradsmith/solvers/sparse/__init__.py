"""The solvers of `scipy.sparse.linalg`."""
