"""Provide the API for defining benchmarks: grids and cases."""
