"""The paged attention of csrc/attention."""
