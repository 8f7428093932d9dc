"""The learning-dynamics probe. docs/probe.md describes the method and the file formats."""
