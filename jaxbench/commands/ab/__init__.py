"""`jaxbench ab` times two versions of the code against each other."""
