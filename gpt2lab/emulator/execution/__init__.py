"""Runs a launch: where its arrays lie, which threads go next, and when to stop."""
