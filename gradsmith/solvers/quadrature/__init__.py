"""Definite integrals. SciPy computes each, and Leibniz's rule gives its derivatives."""
