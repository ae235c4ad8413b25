"""Holds one package per command, with its options, scheduling policy, analysis and report."""
