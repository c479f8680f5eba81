"""Allocation that waits for room instead of failing. None of it needs a cluster."""

from tidegate.memory._allocator import (
    AllocationDeadlock,
    AllocationTimeout,
    AllocatorStatistics,
    RetryingAllocator,
)
from tidegate.memory._gpu import CupyAllocator, retry_on_oom

__all__ = [
    "AllocationDeadlock",
    "AllocationTimeout",
    "AllocatorStatistics",
    "CupyAllocator",
    "RetryingAllocator",
    "retry_on_oom",
]
