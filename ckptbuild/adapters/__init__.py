"""PEFT adapters: joined with each other, or folded into their base."""
