"""Writes up one GPU's figures as HTML, Markdown or PDF."""
