"""Differentiation: the reverse sweep, and forward mode built on it. Start at `differentiate`."""
