"""Saving, retention, resuming and Hub uploads. docs/checkpoints.md specifies the format."""
