"""What ranks run for `trainmark accept`. Each module has `run(loop, arguments)`."""
