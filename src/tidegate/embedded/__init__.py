"""Private: the engine for one machine. `docs/architecture.md` is its map."""
