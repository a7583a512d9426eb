"""Which of a slide's properties are known to be technical. Any other may name a patient."""

import re
from dataclasses import replace

from gpuarrays.writing.image import Image

_DICOM_ATTRIBUTE = re.compile(r"dicom\.|(nrrd|metaimage)\.(DICOM|\w{4}\|\w{4}$)")
"""Also as 3D Slicer and ITK name those that they copy into NRRD and MetaImage headers."""

_NUMBERS = {
    "tiff": "Orientation",
    "aperio": """AppMag MPP Left Top StripeWidth OriginalWidth OriginalHeight Filtered Gamma
        LineCameraSkew LineArea[XY]Offset Focus.Offset Exposure.(Time|Scale) DisplayColor""",
    "hamamatsu": r"""SourceLens [XYZ]OffsetFromSlideCentre Physical(Width|Height) NoLayers
        LayerSpacing BitsPerPixel NoJpeg(Rows|Columns) Objective.Lens.Magnificant
        (YRNP|PSHV|zCoarse|zFine).* (calibration|system).version ccd.(width|height).*
        (coarse|fine).focus.pitch colorfilterID cube.kind exposure.(barcode|slide).*
        (focalplane|slant).(left|right)(top|bottom)
        lane.shift.amount roi.(barcode|slide).macro slide.tickness stage.center
        target.white.intensity valid.D[A-Z]{3} variable.exposuretime""",
    "leica": "aperture objective (bounds|offset)-[xy]",
    "philips": r"""(.*\.)?DICOM_(PIXEL_SPACING|BITS_(ALLOCATED|STORED)|HIGH_BIT|SAMPLES_PER_PIXEL)
        (.*\.)?DICOM_LOSSY_IMAGE_COMPRESSION(_RATIO)? PIM_DP_UFS_INTERFACE_VERSION""",
    "akoya": r"DescriptionVersion (channel\[\d+\].)?(Color|ExposureTime)",
    "ome": "NominalMagnification LensNA PhysicalSize[XYZ] TimeIncrement SignificantBits",
    "metaimage": """NDims DimSize Element(Spacing|Size|NumberOfChannels|Min|Max) HeaderSize Offset
        (Image)?Position Origin TransformMatrix Rotation Orientation CenterOfRotation
        CompressedDataSize ElementToIntensityFunction(Slope|Offset)""",
    "nrrd": """dimension sizes spacings thicknesses space.(directions|origin|dimension)
        measurement.frame axis.?(mins|maxs) (old.?)?(min|max) (byte|line).?skip""",
    "openslide": r"""mpp-[xy] objective-power bounds-(x|y|width|height) level-count icc-size
        (level|region)\[\d+\].(x|y|width|height|downsample|tile-(width|height))""",
    "mirax": r"""GENERAL.(OBJECTIVE_MAGNIFICATION|IMAGENUMBER_[XY])
        LAYER_0_LEVEL_\d+_SECTION.(MICROMETER_PER_PIXEL|OVERLAP)_[XY]""",
    "zeiss": "Information.Image.(Size[XYZCTS]|ComponentBitCount) Scaling.Items.[XYZ].Value",
    "ventana": "Magnification ScanRes Z-(layers|spacing)",
    "trestle": "Objective.Power OverlapsXY JPEG.Quality",
}
"""For each prefix, patterns for the fields that hold numbers."""
_TERMS = {
    "tiff": "Make Model Software PhotometricInterpretation",
    "aperio": "ICC.Profile",
    "hamamatsu": "Product FilterSet",
    "leica": "device-(model|version) illumination-source",
    "philips": "DICOM_(MANUFACTURER|MANUFACTURERS_MODEL_NAME|SOFTWARE_VERSIONS)",
    "akoya": r"AcquisitionSoftware ImageType Objective channel\[\d+\].(Name|Biomarker)",
    "ome": "Creator DimensionOrder (PhysicalSize[XYZ]|TimeIncrement)Unit",
    "metaimage": """ObjectType ElementType BinaryData CompressedData
        (BinaryData|Element)ByteOrderMSB AnatomicalOrientation DistanceUnits Modality""",
    "nrrd": "type encoding endian kinds space (space.)?units center(ing)?s",
    "openslide": "vendor background-color",
}
"""Likewise for those that name a device, a program or a term of the format."""

_NUMERIC = re.compile(r"""([-+\d.,;\s()"e]|none|nan){,2000}""", re.IGNORECASE)
_TERM = re.compile(r"[^\n\\]{,100}")


def is_dicom_attribute(name: str) -> bool:
    return bool(_DICOM_ATTRIBUTE.match(name))


def without_text(image: Image, *, keep_dicom: bool) -> Image:
    """A label image keeps its name, which is that of its folder."""
    described = image.description
    kept = {
        name: value
        for name, value in described.properties.items()
        if _is_technical(name, value) or (keep_dicom and is_dicom_attribute(name))
    }
    name = described.name if image.is_under_its_image else None
    return replace(image, description=replace(described, name=name, properties=kept))


def _is_technical(name: str, value: str) -> bool:
    """Operators type into the oddest fields, so the value has to look the part too."""
    vendor, _, field = name.partition(".")
    return any(
        re.fullmatch("|".join(fields[vendor].split()), field, re.I) and form.fullmatch(value)
        for fields, form in ((_NUMBERS, _NUMERIC), (_TERMS, _TERM))
        if vendor in fields
    )
