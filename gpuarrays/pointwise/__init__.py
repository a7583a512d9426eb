"""Point-wise steps on the GPU, which are written down as a formula and run as one kernel."""

from gpuarrays.pointwise.formula import Formula, deferred, evaluated, rounded, stand_in, stored
from gpuarrays.pointwise.terms import is_held

__all__ = ["Formula", "deferred", "evaluated", "is_held", "rounded", "stand_in", "stored"]
