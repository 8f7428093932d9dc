"""A simulated H100 that runs no kernel, for estimates on a machine without a GPU."""
