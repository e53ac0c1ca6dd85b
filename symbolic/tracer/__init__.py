"""Building graphs by running Python on tensors.

Start with `tensor.py`. A NumPy call on a `Tensor` goes through `registry` to its overload, which
applies ops. `scope` and `views` turn writes into new nodes, and `bodies` traces control flow.
"""
