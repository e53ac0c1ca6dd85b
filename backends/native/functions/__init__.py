"""Elementwise ops in terms of the few that a processor has."""
