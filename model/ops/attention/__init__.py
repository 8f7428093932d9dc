"""Attention kernels for a packed batch."""
