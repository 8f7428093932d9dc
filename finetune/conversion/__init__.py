"""Converts a model to another form: export to other formats, and pruning."""
