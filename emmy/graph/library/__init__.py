"""What generated modules call. They are kept and edited by their users, so these names stay."""
