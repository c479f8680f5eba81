"""A node: one process with its workers, its store and its watch on memory."""
