"""Running a graph in mpmath's numbers, for the elements that need them.

numbers    elementwise ops on one wide number, from their formulas
values     arrays of floats whose wide elements are computed on demand, within a budget
arrays     wide forms of the ops that move and add up elements
matrices   wide forms of factorisations and solves
suspects   which elements of an elementwise op floats may have got wrong
machine    the interpreter, which decides where floats will not do
"""
