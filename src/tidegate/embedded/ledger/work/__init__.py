"""Tasks and actors, from their submission to their end."""
