"""From YAML to validated, expanded rules."""
