"""The cost model: what one tile of a kernel does, how long that takes, and what would make it faster."""
