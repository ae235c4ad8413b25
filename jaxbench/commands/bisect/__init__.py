"""`jaxbench bisect` finds the commit or release at which a case regressed."""
