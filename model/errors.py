"""Exceptions raised by the `model` package."""


class ModelError(Exception):
    """A model or adapter on disk is incomplete, corrupt or unsupported."""
