"""Answers `import ray` in any process that has this folder on its path."""

from tidegate.compat._finder import take_over

take_over("ray")
