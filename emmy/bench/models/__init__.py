"""`emmy bench models`."""
