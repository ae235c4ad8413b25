"""`jaxbench tune` finds the best values of the given axes."""
