"""Benchmarks of jsvd beside its peers. Run `python -m benchmarks --help`."""
