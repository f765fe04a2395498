"""`emmy bench serving`."""
