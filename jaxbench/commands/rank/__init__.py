"""`jaxbench rank` orders alternative implementations by a metric."""
