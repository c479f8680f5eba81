"""Stacks, breakpoints and logging in workers, for both engines."""
