"""The recheck: derivatives at singular points, as limits taken in wide arithmetic.

regions        the part of a graph that belongs to one derivative
sites          what compiled code must watch, to know that a call is on such a point
kinks          which ties of the forward pass are among those places
hidden_zeros   which products and quotients of the backward pass are
sides          runs of a derivative's graph beside its point
agreement      whether those have a common limit
limits         the interpreter that puts such limits in the place of derivatives
"""
