"""The Gated DeltaNet core of csrc/deltanet."""
