"""Private: stops the work that passes its limit of memory or time."""
