"""The cluster's state and every decision. It has no socket, thread, clock or random source."""
