"""From SymPy expressions to graphs (start at `formula`), and back (`to_sympy`).

Importing a module of this package may import SymPy.
"""
