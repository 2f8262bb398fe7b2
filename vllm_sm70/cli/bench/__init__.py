"""Measures a server that has passed the gate, and writes a report that can be posted."""
