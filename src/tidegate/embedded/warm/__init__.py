"""Workers that are born with their libraries imported, and that still behave as fresh ones do."""
