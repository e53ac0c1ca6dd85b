"""From a lowered graph to code. `common/routine.py` says what a back end offers. Private."""
