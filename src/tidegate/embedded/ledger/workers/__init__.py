"""Worker processes, and the pools that they wait in."""
