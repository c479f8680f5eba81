"""Values for the option `scheduling_strategy`, at Ray's import path."""

from tidegate.api.placement import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

__all__ = ["NodeAffinitySchedulingStrategy", "PlacementGroupSchedulingStrategy"]
