"""`jaxbench merge` combines the results of shards."""
