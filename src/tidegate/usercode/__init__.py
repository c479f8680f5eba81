"""Private: finds what a call can see of its caller, and takes that to the worker."""
