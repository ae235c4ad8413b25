"""`jaxbench history` reports step changes and drift in a store or in saved runs."""
