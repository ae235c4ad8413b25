"""`jaxbench run` times cases, and prints a table."""
