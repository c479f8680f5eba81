"""Every call that only Linux has."""
