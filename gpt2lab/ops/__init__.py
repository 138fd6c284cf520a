"""One module an op: its arrays, its NumPy reference, its test shapes, its cost, and its variants."""
