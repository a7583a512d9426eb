"""Formats whose tiles overlap, or that nothing here parses. The optional OpenSlide reads them."""

from contextlib import suppress
from functools import partial

from gpuarrays.errors import CorruptTileError, MissingLibraryError, OpenError
from gpuarrays.formats.base import Files, UnreadableError, choose
from gpuarrays.formats.openslide import hamamatsu, ini, mirax
from gpuarrays.formats.openslide.handle import Plan, library
from gpuarrays.formats.openslide.slide import Slide
from gpuarrays.model import Choice, Layout

SIGNATURE = rb"ZISRAWFILE|SQLite format 3\0.*SVSlideData|[^\0]*Virtual Microscope Specimen]"
"""Zeiss CZI, Sakura, and Hamamatsu VMS and VMU."""
_JPEG, _SQLITE = b"\xff\xd8\xff", b"SQLite format 3\0"
_VMS = b"Virtual Microscope Specimen]"
_FOLLOW_NAMES = ("hamamatsu", "mirax")
"""They are opened only by a plan that has checked those names."""


def recognises(files: Files, start: bytes) -> bool:
    """For a file that starts as no other format does."""
    main = files.main
    if mirax.folder_names(main):
        with suppress(OpenError):
            return not start or start.startswith(_JPEG) or bool(mirax.find_header(files))
    if start.startswith(_SQLITE) and main.path.lower().endswith(".svslide"):
        return True
    if start and not main.url:  # A foreign file is not worth a download.
        with suppress(MissingLibraryError):
            return library().detect_vendor(files.on_disk(main)) is not None
    return False


def read_layout(files: Files, series: Choice) -> Layout:
    library(files.main.path)
    with files.open(files.main) as source:
        is_vms = files.main.size <= ini.LONGEST and _VMS in source.read()
    if is_vms:
        return read_planned(files, series, hamamatsu.plan(files))
    if mirax.folder_names(files.main):
        return read_planned(files, series, mirax.plan(files))
    return read_planned(files, series, Plan(None, "slide", {"slide": files.main}))


def read_planned(files: Files, series: Choice, plan: Plan) -> Layout:
    choose(files, series)
    library(files.main.path)
    slide = Slide(files, plan)
    vendor = slide.handle.vendor()
    # OpenSlide takes a slide with damaged metadata for a generic TIFF, and repeats its overlaps.
    expected = vendor == plan.vendor if plan.vendor else vendor not in _FOLLOW_NAMES
    if not (vendor and expected):
        kind = f"a {plan.vendor} slide" if plan.vendor else "a slide"
        raise UnreadableError(
            f"OpenSlide {library().get_version()} does not recognise it as {kind}"
        )
    try:
        return slide.handle.call(partial(slide.describe, vendor))
    except CorruptTileError as error:
        raise UnreadableError(f"OpenSlide says: {error}") from None
