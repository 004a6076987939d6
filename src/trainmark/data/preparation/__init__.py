"""Writing data sets: from archives to class folders, and from any format to shards."""
