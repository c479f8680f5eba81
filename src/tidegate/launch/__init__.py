"""Runs a program on hosts that ssh or Slurm reaches, and jobs in the background."""
