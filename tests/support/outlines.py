"""Labels that are hard to outline, and an independent check of their outlines."""

import numpy as np
import shapely
from numpy.testing import assert_array_equal
from scipy import ndimage


def noise(seed, shape=(23, 31), kinds=3, filled=0.7):
    """It is full of pixels that meet at corners, of holes that touch, and of islands."""
    rng = np.random.default_rng(seed)
    return (rng.integers(1, kinds + 1, shape) * (rng.random(shape) < filled)).astype("i4")


def blobs(seed, shape=(90, 120)):
    smooth = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2)
    return ndimage.label(smooth > 0.03)[0]


def assert_outlines(table, labels):
    assert_array_equal(table["label"], np.unique(labels[labels != 0]))
    assert table.crs is None
    y, x = np.indices(labels.shape)
    for label, found in zip(table["label"], table.geometry, strict=True):
        inside = labels == label
        assert found.is_valid, shapely.is_valid_reason(found)
        assert_array_equal(shapely.contains_xy(found, x + 0.5, y + 0.5), inside)
        squares = shapely.box(x[inside], y[inside], x[inside] + 1, y[inside] + 1)
        assert found.equals(shapely.union_all(squares))
        parts = shapely.get_parts(found)
        assert len(parts) == ndimage.label(inside)[1]
        assert found.geom_type == ("Polygon" if len(parts) == 1 else "MultiPolygon")
        assert shapely.orient_polygons(found).equals_exact(found, 0)
        for ring in shapely.get_rings(parts):
            moves = np.diff(ring.coords, axis=0) != 0
            assert (moves.sum(axis=1) == 1).all()
            assert (moves != np.roll(moves, 1, axis=0)).all()


def assert_same(found, expected):
    """Vertex for vertex, and column for column."""
    assert type(found) is type(expected)
    assert found.crs == expected.crs
    assert found.to_wkb().equals(expected.to_wkb())
