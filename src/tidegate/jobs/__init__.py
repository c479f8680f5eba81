"""Runs many calls in batches, for `imap`, Pool, Executor and the joblib back end."""
