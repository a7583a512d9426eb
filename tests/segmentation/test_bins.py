"""Labels that are enlarged keep their objects, and get smooth outlines."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from skimage.measure import label, perimeter

from gpuarrays.segmentation.bins import REACH, enlarged


@pytest.mark.parametrize("bins", [(2, 2), (8, 8), (4, 2), (1, 2)])
def test_ragged_objects_stay_connected_and_look_no_further_than_the_reach(reader, bins):
    labels = label(np.random.default_rng(0).integers(0, 3, (40, 50)), connectivity=1)
    labels *= (np.bincount(labels.ravel()) > 1)[labels]
    found = reader.host(enlarged(reader.xp.asarray(labels), bins))
    assert_array_equal(np.unique(found), np.unique(labels))
    assert label(found, connectivity=1).max() == len(np.unique(labels)) - 1
    part = reader.host(enlarged(reader.xp.asarray(labels)[10:30, 7:], bins))
    (down, across), inner = bins, np.s_[REACH * bins[0] : -REACH * bins[0], REACH * bins[1] :]
    assert_array_equal(part[inner], found[10 * down : 30 * down, 7 * across :][inner])


@pytest.mark.parametrize("edge", [2, 4])
def test_a_disc_keeps_its_area_and_its_perimeter(edge):
    def disc(scale):
        y, x = (np.indices((20 * scale,) * 2) + 0.5) / scale
        return (np.hypot(y - 9.8, x - 10.3) < 7).astype(int)

    found, fine = enlarged(disc(1), (edge, edge)), disc(edge)
    stairs = disc(1).repeat(edge, 0).repeat(edge, 1)
    assert found.sum() == pytest.approx(fine.sum(), 0.03)
    assert perimeter(found) == pytest.approx(perimeter(fine), 0.05)
    assert perimeter(stairs) > 1.04 * perimeter(found)
