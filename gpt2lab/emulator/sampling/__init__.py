"""Counts what a launch of any size does, from a sample of its blocks and of its loops' laps. It computes no result."""
