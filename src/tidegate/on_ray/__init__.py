"""The Engine protocol on Ray. Only `driver.connect` can be imported where Ray is not installed."""
