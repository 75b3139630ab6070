"""Endpoints, their operations and their completions."""
