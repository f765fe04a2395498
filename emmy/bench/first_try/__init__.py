"""`emmy bench first-try`: kernels as a newcomer first writes them."""
