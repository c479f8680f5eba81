"""Stacks, breakpoints, logging, progress bars and metrics in workers, for both engines."""
