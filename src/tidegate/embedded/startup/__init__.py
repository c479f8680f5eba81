"""Starts a cluster, or joins one."""
