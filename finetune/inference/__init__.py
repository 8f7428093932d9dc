"""Generates text from a model, a run or an adapter."""
