"""The benchmarks behind `emmy bench`. Each has `add_arguments(parser)` and `run(args)`."""
