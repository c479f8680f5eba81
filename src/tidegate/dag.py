"""Graphs of calls, which `.bind()` builds."""

from tidegate.api.graphs import DAGNode, InputNode, MultiOutputNode

__all__ = ["DAGNode", "InputNode", "MultiOutputNode"]
