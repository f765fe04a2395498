"""`emmy bench low-precision`."""
