"""`jaxbench compare` reports the difference between saved or pasted results."""
