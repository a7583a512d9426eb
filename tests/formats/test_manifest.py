"""Every public file that is not Zarr, against the pixels that independent readers gave."""

import pytest

from tests.support.files import digest, public_files

FOLDERS = ("svs", "tiff", "cog", "ome-tiff", "ndpi", "dicom", "metaimage", "nrrd")


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("folder", FOLDERS)
def test_public_files_match_their_manifest(reader, public_data, folder, trusted):
    for path, entry in public_files(public_data, folder):
        if trusted and not any(codec in str(entry).lower() for codec in ("zstd", "deflate")):
            continue
        slide = reader.open(path, trusted=trusted)
        found = [(list(x.shape), x.dtype.name, digest(reader.host(x))) for x in slide]
        assert found == [(e["shape"], e["dtype"], e["sha256"]) for e in entry["levels"]], path
        assert slide.axes == entry["levels"][0]["axes"].lower().replace("s", "c")
        if folder in ("svs", "ndpi"):
            expected = {s["name"].lower(): s["levels"][0]["sha256"] for s in entry["other_series"]}
            assert {k: digest(reader.host(v)) for k, v in slide.associated.items()} == expected
