"""The head's process, around the ledger."""
