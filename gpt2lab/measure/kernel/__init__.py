"""The instruments for one kernel at one shape."""
