"""Keeps finished results in a folder, under keys made of the user's code and the arguments."""
