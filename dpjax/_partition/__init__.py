"""The partitioner: running a one-device function on the shards of its arguments."""
