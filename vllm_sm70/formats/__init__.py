"""Checkpoint packings, and their way into the AWQ layout."""
