"""The transformer, its kernels and its file formats.

This package does not depend on training, process groups, training configs or downloads.
"""
