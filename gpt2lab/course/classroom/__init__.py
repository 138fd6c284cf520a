"""Grades a class's hand-ins, none of which is trusted."""
