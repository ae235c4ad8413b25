"""`jaxbench track` adds commits to a store of paired ratios."""
