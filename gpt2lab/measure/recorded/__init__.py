"""Recordings: what one holds, how it is made, and how it is found and read."""
