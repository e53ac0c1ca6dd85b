"""The ops, one record each: a type rule, a kernel and the traits that `ir/op.py` describes.

Start at `elementwise.py` and `shape.py`. Derivatives and decompositions are in `rewrite/rules/`.
"""
