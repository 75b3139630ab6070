"""Servers and peers: transfers by host and port."""
