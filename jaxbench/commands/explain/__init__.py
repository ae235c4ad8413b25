"""`jaxbench explain` breaks down a case's time and memory."""
