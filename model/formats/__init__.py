"""Reads and writes the file formats of other programs.

Each format has one module, which converts tensor names, row orders and config fields in both
directions. *Native* tensors are those that the model uses: they have Mistral's names and Hugging
Face's RoPE row order. *Stored* tensors are as they appear in a file.
"""
