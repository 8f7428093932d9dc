"""The backends that compute a block's operations, and their kernels."""
