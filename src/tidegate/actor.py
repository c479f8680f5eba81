"""The classes behind actors, for annotations and `isinstance`, and `exit_actor`."""

from tidegate.api.actors import ActorClass, ActorHandle, ActorMethod, exit_actor

__all__ = ["ActorClass", "ActorHandle", "ActorMethod", "exit_actor"]
