"""What the build runs. It is not installed."""
