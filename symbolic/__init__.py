"""What a program is: the IR, its ops, the tracer, and the overloads of NumPy and SciPy."""
