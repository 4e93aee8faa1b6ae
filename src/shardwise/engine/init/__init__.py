"""What `shard` does once: checks, first values, and cutting parameters into shards."""
