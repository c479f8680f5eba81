"""The process that runs users' code: tasks one after another, or one actor."""
