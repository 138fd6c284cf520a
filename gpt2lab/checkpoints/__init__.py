"""A model as it is stored: finding it, and reading its shape, weights and tokenizer."""
