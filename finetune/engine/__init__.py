"""Loads, shards and runs a model: forward passes, generation and the optimizer."""
