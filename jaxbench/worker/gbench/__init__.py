"""Runs plain benchmarks, which are written for google_benchmark and not for jaxbench."""
