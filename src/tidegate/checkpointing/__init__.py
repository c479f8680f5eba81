"""`checkpoint_dir=` for actors. Engines know only that such an actor has a stand-in class."""
