"""Private: the `tidegate` command."""
