"""Implements the worker process, which runs the user's code and is the only one that starts JAX.

A worker may run under another interpreter, so this package depends only on the standard library,
NumPy, JAX and google_benchmark.
"""
