"""Scheduled IR -> thread IR -> LLVM IR -> PTX."""
