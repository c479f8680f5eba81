"""The calling side: the engine of a driver, or of a worker that starts work of its own."""
