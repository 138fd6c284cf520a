"""Views that draw data."""
