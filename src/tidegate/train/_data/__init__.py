"""Reads users' tables: finds their files, checks them, and codes their rows for a library."""
