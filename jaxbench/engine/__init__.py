"""Runs measurements for every command: workers, the runner and the sampler."""
