"""State outside a function's arguments, and the guards that check it on each call."""
