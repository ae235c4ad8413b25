"""Output checks, and guards that detect a benchmark that would time the wrong work."""
