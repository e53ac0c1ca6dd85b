"""Equality saturation with egglog (`saturation`), and choosing a graph from it (`extraction`)."""
