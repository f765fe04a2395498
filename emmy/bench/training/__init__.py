"""`emmy bench training`."""
