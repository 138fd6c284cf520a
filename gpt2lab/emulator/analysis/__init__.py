"""Watches a launch's accesses: for races, for memory that nobody wrote, and to count traffic."""
