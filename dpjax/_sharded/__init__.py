"""Running a loss that was written for whole parameters on their shards."""
