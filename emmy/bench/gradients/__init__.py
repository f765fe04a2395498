"""`emmy bench gradients`."""
