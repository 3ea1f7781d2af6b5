"""Finds the checkpoints that a trainer wrote, with their steps and scores, and selects among them."""
