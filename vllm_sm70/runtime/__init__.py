"""Finds, loads and launches kernel images. Importing it touches no driver."""
