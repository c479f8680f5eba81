"""Private: keeps finished results in a folder, under keys made of the code and the arguments."""
