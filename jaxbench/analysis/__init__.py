"""Compute verdicts, rankings and gate results from measurement records."""
