"""Evaluation of a model: the loss on held-out data, and in-context learning (ICL) tasks."""
