"""The Engine protocol on Ray. Only `connect` can be imported where Ray is not installed."""
