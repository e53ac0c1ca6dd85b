"""Choosing what is stored, what shares a pass over memory, and the order of each nest's loops."""
