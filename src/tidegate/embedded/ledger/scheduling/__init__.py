"""Which waiting work gets which resources."""
