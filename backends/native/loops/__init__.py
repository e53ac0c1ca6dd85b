"""The loop IR, the writers that build it from a plan, and its rendering as Python."""
