"""Equality saturation with egglog, and extraction of the cheapest graph."""
