"""The overloads of `scipy.optimize`. SciPy finds each solution, and `implicit` differentiates it."""
