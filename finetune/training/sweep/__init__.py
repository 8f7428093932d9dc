"""Hyperparameter sweeps: one ordinary run for each trial."""
