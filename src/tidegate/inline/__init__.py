"""The engine for tests: tasks and actors run on threads of the caller's own process."""
