"""From nodes to kernels: `narrowing`, then `statements`, then `schedule`, which forms the `groups`."""
