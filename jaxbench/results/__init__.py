"""Defines the data model of measurements: the record, its rows and its origin."""
