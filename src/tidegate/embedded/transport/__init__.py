"""Sockets, files and shared memory, through which the engine's processes reach each other."""
