"""Class folders, TFRecords and WebDataset shards."""
