"""What a TIFF page holds that a layout does not, in phrases for a conversion to print."""

from collections.abc import Collection, Mapping

from tifffile import PHOTOMETRIC, TiffPage

from gpuarrays.formats.tiff import tags
from gpuarrays.formats.tiff.encoding import Pages, decodes_to_rgb

PAGES = "further pages of the file"

_FIRST_PRIVATE = 32768
_STORAGE = (*range(32995, 32999), 33432, 34675, 50674, 50838, 50839)
"""Private tags that are read: depth, copyright, the ICC profile, LERC's and ImageJ's."""
_BLOCKS = {
    "the geo-referencing": (33550, 33920, 33922, 34264, 34735, 34736, 34737, 50844),
    "the position on the stage or the page": (286, 287),
    "the no-data value": (42113,),
    "GDAL's metadata": (42112,),
    "the EXIF metadata": (34665, 34853),
    "the XMP metadata": (700,),
    "the IPTC metadata": (33723,),
    "Photoshop's layers and resources": (34377, 37724),
    "the scale of the values": (33445,),  # Of a Molecular Dynamics gel.
}
_MEANINGS: dict[int, str] = {
    PHOTOMETRIC.MINISWHITE: "the mark that zero is white",
    PHOTOMETRIC.SEPARATED: "the mark that the channels are inks (CMYK)",
    PHOTOMETRIC.YCBCR: "the mark that the channels are YCbCr",
    PHOTOMETRIC.CFA: "the pattern of the colour filters",
    **dict.fromkeys(
        (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB, PHOTOMETRIC.ITULAB),
        "the mark that the channels are Lab",
    ),
}


def of(page: TiffPage, read: Collection[int] = ()) -> tuple[str, ...]:
    """`read` are the private tags that the dialect has read."""
    codes = {tag.code for tag in page.tags}
    others = codes.difference(read, _STORAGE, *_BLOCKS.values())
    meaning = "" if decodes_to_rgb(page) else _MEANINGS.get(page.photometric, "")
    if page.photometric == PHOTOMETRIC.YCBCR and page.samplesperpixel == 1:
        meaning = ""
    return those(
        {
            meaning: bool(meaning),
            "the palette": "ColorMap" in page.tags and not tags.palette_colour(page),
            **{phrase: not codes.isdisjoint(block) for phrase, block in _BLOCKS.items()},
            "the vendor's own metadata": max(others) >= _FIRST_PRIVATE,
        }
    )


def in_later_pages(stack: Pages) -> tuple[str, ...]:
    """The second stands for them all."""
    first, second = (*stack[:2], None)[:2]
    if first is None or second is None:
        return ()
    pages = first.aspage(), second.aspage()
    texts = (
        [tags.text_of(page, tag) for page in pages] for tag in ("ImageDescription", "PageName")
    )
    return those({"the text of each later page": any(b and a != b for a, b in texts)})


def those(phrases: Mapping[str, object]) -> tuple[str, ...]:
    """The ones that hold."""
    return tuple(phrase for phrase, holds in phrases.items() if holds)
