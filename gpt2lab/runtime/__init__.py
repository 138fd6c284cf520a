"""Compiles CUDA source, checks each launch, and runs it on a device."""
