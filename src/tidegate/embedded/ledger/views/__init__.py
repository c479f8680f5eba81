"""Reports, explanations and warnings. These parts change no record."""
