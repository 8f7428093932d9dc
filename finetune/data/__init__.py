"""The data pipeline, from files to microbatches.

A row passes through `file_readers`, `row_parser`, `row_encoder` (with `tokenization`),
`token_cache`, `samples`, `batch_sampler` (with `packing`) and `microbatches`, in that order.
`dataset` applies the config's `data` section to the stages up to `samples`.
"""
