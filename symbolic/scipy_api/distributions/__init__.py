"""The univariate distributions of scipy.stats. Its modules are imported when a trace meets one.

`methods` has the public methods, which all distributions share. They call a distribution's private
ones, such as `_logpdf`, which are traced from SciPy's or the user's source unless `continuous` or
`discrete` has a formula for them.
"""
