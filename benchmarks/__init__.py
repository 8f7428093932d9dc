"""Benchmarks of speed, memory and accuracy. The pages in docs/ record their results."""
