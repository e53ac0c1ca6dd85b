"""Source conversion: a function's syntax tree, rewritten to call the runtime's hooks.

`conversion.converted` drives it: find the tree (`source`), remove `jumps`, then rewrite
`statements` and `expressions`.
"""
