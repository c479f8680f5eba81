"""Enforcing `max_memory` on a Ray node: the guard's process, and a worker's link to it."""
