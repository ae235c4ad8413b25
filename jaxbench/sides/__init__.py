"""Resolves a TARGET and a SIDE of the command line to a launch configuration for a worker.

A target is a bench file, a bundled suite or a directory of tests. A side is one of the two versions
that are compared, such as a git revision, a saved run or a package release.
"""
