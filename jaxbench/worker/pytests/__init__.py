"""Runs test suites that were written for pytest-benchmark."""
