"""The outputs of `trainmark accept`."""
