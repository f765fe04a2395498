"""The graph: its nodes, their index arithmetic, and how to build them."""
