"""Runs the rounds on workers that may die, freeze, come and go."""
