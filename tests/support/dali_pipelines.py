"""DALI pipelines over slides. Importing this skips a test file without DALI."""

import numpy as np
import pytest

from gpuarrays.interop.dali import RegionSource

dali = pytest.importorskip("nvidia.dali")
fn = dali.fn


def mixed(slides, count, seed=0):
    """Regions of odd sizes, so that samples start at any address."""
    random = np.random.default_rng(seed)
    corners, sizes = 2 * random.integers(0, 150, (count, 2)), random.integers(20, 200, (count, 2))
    levels = random.integers(0, 2, count)
    owners = [slides[n % len(slides)] for n in range(count)]
    return list(zip(owners, corners.tolist(), sizes.tolist(), levels.tolist(), strict=True))


def place_of(slide):
    return "gpu" if slide.device == "cuda" else "cpu"


def pipeline(source, place, then=None, settings=(), **options):
    """`then` maps the first output, and `settings` are the pipeline's."""
    defaults = {"batch_size": 4, "num_threads": 2, "device_id": 0 if place == "gpu" else None}
    pipe = dali.Pipeline(**defaults | dict(settings))
    with pipe:
        nodes = fn.external_source(source, device=place, **options)
        first, *others = nodes if isinstance(nodes, list) else [nodes]
        pipe.set_outputs(then(first) if then else first, *others)
    return pipe


def on_host(outputs):
    return [[np.array(sample) for sample in output.as_cpu()] for output in outputs]


def epoch(pipe):
    """For each output, all its samples; and then the lengths of the batches."""
    batches = []
    try:
        while True:
            batches.append(on_host(pipe.run()))
    except StopIteration:
        pipe.reset()
    outputs = [[s for batch in output for s in batch] for output in zip(*batches, strict=True)]
    return *outputs, [len(batch[0]) for batch in batches]


def shuffled(regions, settings=(), parallel=False, **options):
    source = RegionSource(regions, 4, outputs=("pixels", "indices"), shuffle=True, **options)
    options = {"num_outputs": 2, "batch_info": True, "parallel": parallel}
    return pipeline(source, place_of(regions[0][0]), settings=settings, **options)
