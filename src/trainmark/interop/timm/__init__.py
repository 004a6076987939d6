"""timm's train.py."""
