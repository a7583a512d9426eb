"""Statistics of a whole array, or of each of its channels, at about the speed of reading it.

`axis` names the axes to reduce, as in NumPy; the others are the channels. `where` selects pixels,
by a mask on any grid or by shapes. A lazy array or mask gives a lazy result. A single number is a
NumPy scalar, and anything larger is on the input's device. For a DataArray of xarray, axes go by
name, and by default each c and t has a result of its own.
"""

from gpuarrays.stats.histograms import histogram
from gpuarrays.stats.moments import mean, std
from gpuarrays.stats.otsu import threshold_otsu
from gpuarrays.stats.percentiles import percentile

__all__ = ["histogram", "mean", "percentile", "std", "threshold_otsu"]
