"""Looking into a Ray cluster. Nothing here changes it."""
