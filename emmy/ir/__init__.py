"""One SSA structure for three levels: tiles, scheduled tiles, and threads."""
