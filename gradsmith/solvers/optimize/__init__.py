"""The overloads of `scipy.optimize`. SciPy finds a solution, and `implicit` differentiates it."""
