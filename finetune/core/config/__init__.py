"""The training config: its schema, parsing and validation."""
