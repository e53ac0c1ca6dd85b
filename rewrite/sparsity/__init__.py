"""Jacobians: patterns, colourings and batches of unit vectors. Start at `jacobian_matrices`."""
