"""Objects: who refers to each, where it lies, and how it could be made again."""
