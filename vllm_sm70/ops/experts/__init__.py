"""Mixture-of-experts layers on the main loops of csrc/turbomind."""
