"""The bridge to SymPy. Importing a module of this package may import SymPy."""
