"""What ties a stored winner or figure to a kernel: fingerprints, the winners of sweeps, and older files."""
