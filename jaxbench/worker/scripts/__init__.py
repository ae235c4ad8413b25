"""Runs a script that registers no benchmark, and turns the work that it does into cases."""
