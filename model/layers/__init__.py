"""The modules that a transformer is built from."""
