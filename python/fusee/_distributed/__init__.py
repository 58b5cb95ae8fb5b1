"""Collectives on the user's process groups."""
