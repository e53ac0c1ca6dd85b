"""Jacobians: their patterns, colourings and batches of unit vectors."""
