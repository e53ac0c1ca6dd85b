"""Source conversion: a function's syntax tree, rewritten to call the runtime's hooks."""
