"""Errors, config, file I/O, processes and process groups. Importing it does not import torch."""
