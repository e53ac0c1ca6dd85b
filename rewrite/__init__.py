"""Rules, the reverse sweep, the egglog engine, extraction and rule verification. Private."""
