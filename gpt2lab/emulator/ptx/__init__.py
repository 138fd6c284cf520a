"""Reads PTX, and works out what its code says before it runs."""
