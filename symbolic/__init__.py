"""What a program is: types, ops, nodes, tensors, and the NumPy and SymPy spellings. Private."""
