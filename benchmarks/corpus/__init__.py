"""Unchanged functions of published packages, checked against central differences."""
