"""What each instruction does to the registers and the memory of a batch of blocks."""
