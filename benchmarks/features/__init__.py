"""Benchmarks of single features, each run as `python -m benchmarks.features.NAME`."""
