"""Times the sum of a slide in each encoding, on the GPU and by the host routes, beside peers."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from dask.system import CPU_COUNT

from benchmarks import host_peers, nvtiff, ours, slides
from benchmarks.timing import UnavailableError, isolated, row

SLIDES = {
    "none": partial(slides.lossless, codec="none"),
    "lzw": partial(slides.lossless, codec="lzw"),
    "lzw+predictor": partial(slides.lossless, codec="lzw", predictor=True),
    "zstd": partial(slides.lossless, codec="zstd"),
    "deflate": partial(slides.lossless, codec="deflate"),
    "ndpi": slides.ndpi,
}
READERS = {
    "gpu": ("GPU, trusted", partial(ours.read, device="cuda", summed=True, trusted=True)),
    "default": ("GPU, not trusted", partial(ours.read, device="cuda", summed=True)),
    "cpu": ("CPU", partial(ours.read, device="cpu", summed=True)),
    "nvtiff": ("nvTIFF", nvtiff.nvtiff),
    "cucim": (f"cuCIM, {CPU_COUNT} processes", host_peers.cucim),
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.encodings", description=__doc__)
    add = parser.add_argument
    add("source", type=Path, help="a small RGB slide")
    add("--size", type=int, default=30_720, help="the slides' edge in pixels")
    add("--slides", nargs="*", choices=SLIDES, default=list(SLIDES))
    add("--readers", nargs="*", choices=READERS, default=list(READERS))
    add("--scratch", type=Path, help="where to make the temporary folder")
    options = parser.parse_args()

    passed = True
    row(["Tiles", "MB", *(f"{READERS[key][0]}, GPix/s" for key in options.readers)], header=True)
    for name in options.slides:
        with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
            mosaic = SLIDES[name](options.source, Path(scratch, "slide.tif"), options.size)
            cells = []
            for key in options.readers:
                # On NDPI, cuCIM takes a path that is too slow to wait for.
                skipped = (name, key) == ("ndpi", "cucim")
                cell, right = ("not run", True) if skipped else _measure(key, mosaic)
                cells.append(cell)
                passed &= right or key in ("nvtiff", "cucim")
            row([name, f"{mosaic.path.stat().st_size / 1e6:.0f}", *cells])
    return 0 if passed else 1


def _measure(key: str, mosaic: slides.Mosaic) -> tuple[str, bool]:
    """What to print, and whether nothing went wrong."""
    try:
        result = isolated(READERS[key][1], mosaic)
    except (ImportError, UnavailableError) as reason:
        return f"not run: {reason}", True
    except Exception as error:
        return f"failed: {error!r}", False
    wrong = f" (off by {result.difference})" if result.difference else ""
    return f"{result.value:.3g}{wrong}", not wrong


if __name__ == "__main__":
    sys.exit(main())
