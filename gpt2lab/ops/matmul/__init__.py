"""matmul, the op with the longest ladder: its variants, and how each is launched."""
