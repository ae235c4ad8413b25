"""Defines a format-independent model of a report, and a renderer for each output format."""
