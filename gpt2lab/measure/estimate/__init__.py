"""A kernel's time with no GPU: what a sample of its launch does, over a few rates of the card. See docs/estimate.md."""
