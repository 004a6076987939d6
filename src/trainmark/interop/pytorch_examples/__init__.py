"""imagenet/main.py of pytorch/examples."""
