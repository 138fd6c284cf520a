"""Speculative decoding: a small model proposes tokens, and the model checks them in one lap."""
