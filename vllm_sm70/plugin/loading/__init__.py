"""From a checkpoint's files into the layers."""
