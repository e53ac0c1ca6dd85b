"""Passes from graph to graph behind vmap, jvp and Jacobians."""
