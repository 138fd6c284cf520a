"""GPT-2 itself: its weights on a device, its forward pass, generation and scoring."""
