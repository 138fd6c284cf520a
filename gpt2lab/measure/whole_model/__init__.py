"""The instruments for a whole model."""
