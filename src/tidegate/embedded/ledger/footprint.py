"""What a function's tasks have needed, and from that what the next will: a line through the peaks.

The line gives the peak by the size of the input. Older tasks count for less and less, and longer
ones for more, since they are the ones that are likely to be running at any moment.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from tidegate._sizes import MIB

_KEPT = 0.97
"""What is left of the earlier tasks' weight after each new one."""
_DEVIATIONS = 1.0
"""With two, very uneven tasks took twice as long; with none, a tenth of their runs were lost."""
_STILL_GROWING = 1.5
"""What we take a stopped task to need, in times what it had."""
_ABOUT_THE_SAME = 1.1
"""The node's reading of a worker may pass the worker's own of its task by this much."""


class Estimate(NamedTuple):
    mean_bytes: float
    variance: float = 0.0


def likely_peak_bytes(estimates: Iterable[Estimate]) -> float:
    """Return what tasks will seldom pass together. Uneven ones are not all at their worst."""
    means, variances = zip(*estimates, strict=True)
    return float(sum(means) + _DEVIATIONS * math.sqrt(sum(variances)))


class Footprint:
    __slots__ = (
        "_covariance",
        "_input",
        "_input_variance",
        "_largest",
        "_peak",
        "_peak_variance",
        "_weight",
    )

    def __init__(self) -> None:
        self._weight = self._input = self._peak = self._largest = 0.0
        self._input_variance = self._peak_variance = self._covariance = 0.0

    def add(self, input_bytes: int, peak_bytes: int, duration_s: float) -> None:
        self._largest = max(self._largest, peak_bytes)
        weight = max(duration_s, 1e-4)
        self._weight = self._weight * _KEPT + weight
        new = weight / self._weight
        old, more_input, more_peak = 1 - new, input_bytes - self._input, peak_bytes - self._peak
        self._input += new * more_input
        self._peak += new * more_peak
        self._input_variance = old * (self._input_variance + new * more_input**2)
        self._peak_variance = old * (self._peak_variance + new * more_peak**2)
        self._covariance = old * (self._covariance + new * more_input * more_peak)

    def guess(self, input_bytes: int, peak_bytes: int) -> None:
        """Take this for the need until a task has finished."""
        if not self._weight and peak_bytes > self.estimate(input_bytes).mean_bytes:
            self._input, self._peak = input_bytes, peak_bytes

    def need_after_stop(self, used_bytes: int) -> float:
        """It may have been growing still, but hardly past the most that any task ended with."""
        grown = used_bytes * _STILL_GROWING
        if used_bytes > self._largest * _ABOUT_THE_SAME:
            return grown
        return min(grown, max(used_bytes, self._largest))

    def estimate(self, input_bytes: int) -> Estimate:
        # Until inputs of different sizes say otherwise, the need is in proportion to a large input.
        presumed = self._peak / self._input if self._input >= MIB else 0.0
        doubt = (self._input / 20 + MIB / 4) ** 2
        slope = max(0.0, (self._covariance + doubt * presumed) / (self._input_variance + doubt))
        unexplained = self._peak_variance + slope * (
            slope * self._input_variance - 2 * self._covariance
        )
        mean_bytes = self._peak + slope * (input_bytes - self._input)
        return Estimate(max(0.0, mean_bytes), max(0.0, unexplained))
