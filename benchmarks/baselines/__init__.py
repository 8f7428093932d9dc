"""Baseline implementations on TRL, transformers and PEFT, for the benchmarks to compare with."""
