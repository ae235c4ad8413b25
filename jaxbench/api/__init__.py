"""The Python API for scripts and notebooks. Functions are pickled and timed in new processes."""
