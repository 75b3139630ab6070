"""Stands in for Mooncake while the folder above this one is on PYTHONPATH."""
