"""torchvision's references/classification."""
