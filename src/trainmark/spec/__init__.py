"""What the harness and the workers agree on. Standard library only."""
