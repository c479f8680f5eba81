"""Private: the protocol between the API and an engine, and the plain data that crosses it."""
