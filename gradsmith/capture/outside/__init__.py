"""State outside a function's arguments, and the guards that check it on each call.

Start at `recording`. Converted code tells it of each read (`reads`); for any other code, all that
can be reached is guarded (`freezing`). Both write the checking function through `guards`.
Changes go in the journal of `writes`, and `write_back` makes them after each call.
"""
