"""Images, from files to batches, for every framework."""
