"""Make for model checkpoints."""
