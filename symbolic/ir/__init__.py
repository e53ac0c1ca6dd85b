"""The intermediate representation, which knows nothing of `Tensor` or of display.

A program is a graph of nodes. Each `Node` applies an `Op` to other nodes and has a type, whose
shape may hold symbolic sizes (`dims`). Start with `node.py`; `interpreter.py` gives the meaning.
"""
