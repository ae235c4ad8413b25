"""Runs bench files, lists their cases, and isolates the variants that share a process."""
