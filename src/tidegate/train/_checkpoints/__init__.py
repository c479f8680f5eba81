"""The log of finished rounds, and how it knows its own job, in each format."""
