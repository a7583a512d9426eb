"""Every public file that is not Zarr, against the pixels that independent readers gave."""

import pytest

from tests.support.files import digest, public_files

FOLDERS = ("svs", "tiff", "cog", "ome-tiff", "ndpi", "dicom", "metaimage", "nrrd")


@pytest.mark.parametrize("folder", FOLDERS)
def test_public_files_match_their_manifest(reader, public_data, folder):
    for path, entry in public_files(public_data, folder):
        slide = reader.open(path)
        found = [(list(x.shape), x.dtype.name, digest(reader.host(x))) for x in slide]
        assert found == [(e["shape"], e["dtype"], e["sha256"]) for e in entry["levels"]], path
        assert slide.axes == entry["levels"][0]["axes"].lower().replace("s", "c")
        if folder in ("svs", "ndpi"):
            expected = {s["name"].lower(): s["levels"][0]["sha256"] for s in entry["other_series"]}
            assert {k: digest(reader.host(v)) for k, v in slide.associated.items()} == expected


def test_public_deflate_and_zstd_need_no_help(kernels, public_data, no_help_from_the_host):
    found = [each for folder in FOLDERS[:4] for each in public_files(public_data, folder)]
    found = [(p, e) for p, e in found if any(c in str(e) for c in ("DEFLATE (8)", "ZSTD (50000)"))]
    assert len(found) > 1
    for path, entry in found:
        digests = [digest(kernels.host(level)) for level in kernels.open(path)]
        assert digests == [level["sha256"] for level in entry["levels"]], path
