"""From calls of ATen's operators to Emmy's graph. `core` takes the calls, and each other file has a subject's rules."""
