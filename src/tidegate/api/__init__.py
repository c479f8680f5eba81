"""Private: the decorators, option checks and handles behind the public names."""
