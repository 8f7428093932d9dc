"""One-shot pruning. docs/sparsity.md describes the methods."""
