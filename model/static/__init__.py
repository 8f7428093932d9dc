"""The training pass on static shapes: compiled blocks, padded microbatches and CUDA graphs."""
