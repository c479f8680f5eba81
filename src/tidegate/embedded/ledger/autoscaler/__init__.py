"""Which nodes to start for waiting work, and which idle ones to let go."""
