"""Looking into a Ray cluster. Nothing here changes it."""

WATCHERS_NAMESPACE = "tidegate-watchers"
"""A watcher must join Ray as a job. This tells it from the programs."""
