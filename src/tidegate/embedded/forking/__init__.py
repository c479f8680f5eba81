"""Makes the engine's processes, by a fork wherever that is safe."""
