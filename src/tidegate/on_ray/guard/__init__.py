"""Enforcing `max_memory` and `timeout_s` on a Ray node: the guard, and a worker's link to it."""
