"""Which files a header may name, on disk and at a URL."""

import uuid
import zipfile

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuarrays.errors import (
    MissingFileError,
    OpenError,
    OpenPermissionError,
    StoragePermissionError,
)
from gpuarrays.storage.location import files_round, key_of

NAMES = ("scan/head", "scan/Data.raw", "scan/Sub/é 100% #1?.raw", "scan2/other.raw", "other.raw")


@pytest.fixture
def tree(tmp_path):
    """Each file holds its name."""
    for name in NAMES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    return tmp_path


@pytest.fixture(params=["disk", "http", "s3", "memory", "zip", "cache"])
def round_head(request, tree):
    """A function that gives the files round scan/head."""
    fixture, access = request.getfixturevalue, None
    if request.param == "disk":
        head = tree / "scan/head"
    elif request.param in ("http", "cache"):
        web = fixture("web")
        web.fault = lambda asked: None if asked.query == "token=1" else 403
        head = "simplecache::" * (request.param == "cache") + f"{web.url}/scan/head?token=1"
    elif request.param == "zip":
        with zipfile.ZipFile(tree / "a.zip", "w") as archive:
            for name in NAMES:
                archive.write(tree / name, name)
        head = f"zip://scan/head::file://{tree}/a.zip"
    else:
        top, system = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
        if request.param == "s3":
            top, system, access = fixture("bucket"), fixture("s3"), fixture("options")
        for name in NAMES:
            system.pipe_file(f"{top}/{name}", name.encode())
        head = f"{top}/scan/head"
    return lambda trusted=False: files_round(key_of(head, access, trusted=trusted))


def text(folder, name):
    with folder.open(folder.named(name)) as stream:
        return stream.read().decode()


def test_names_inside_the_folder(round_head):
    folder = round_head()
    for name in ("Data.raw", "./Data.raw", "Sub/../Data.raw", "../scan/Data.raw", r".\DATA.RAW"):
        assert text(folder, name) == "scan/Data.raw"
    for name in ("Sub/é 100% #1?.raw", r"sub\É 100% #1?.RAW"):
        assert text(folder, name) == NAMES[2]
    assert folder.named("head") == folder.main
    for name in (
        "absent.raw",
        "Data.raw/deeper",
        "",
        "a\0b",
        "%2e%2e/other.raw",
        "\udcff",
        "C:/a",
        "a:",
        "a" * 300,
    ):
        with pytest.raises(MissingFileError, match=r"head.* needs the file"):
            folder.named(name)
    with pytest.raises(OpenError, match=r"head.* needs"):
        folder.named("Sub")


def test_names_outside_need_trust(round_head):
    wary, trusting = round_head(), round_head(trusted=True)
    for name in ("../other.raw", r"..\other.raw", "Sub/../../other.raw", "../scan2/other.raw"):
        with pytest.raises(OpenPermissionError, match=r"outside its folder.*trusted=True"):
            wary.named(name)
        assert text(trusting, name).endswith("other.raw")
    for name in ("../absent.raw", "/absent.raw"):  # Or a header could learn what exists.
        with pytest.raises(OpenPermissionError):
            wary.named(name)


def test_neighbours_and_copies(round_head):
    folder = round_head()
    data, head = folder.neighbours()
    assert (data, head) == (folder.named("Data.raw"), folder.main)
    top, deeper = folder.on_disk(head).parent, folder.on_disk(folder.named("Sub/é 100% #1?.raw"))
    assert folder.on_disk(data) == top / "Data.raw"
    assert deeper == top / "Sub/é 100% #1?.raw"
    assert deeper.read_text() == NAMES[2]


@pytest.mark.parametrize("trusted", [False, True])
def test_a_header_at_a_url_stays_on_its_server(web, tree, trusted):
    folder, local = files_round(key_of(f"{web.url}/scan/head", trusted=trusted)), tree / "other.raw"
    web.requests.clear()
    for name in (
        f"file://{local}",
        f"{web.url}/other.raw",
        f"{web.url.removeprefix('http:')}/other.raw",
        f"a::{local}",
        "../../../other.raw",
    ):
        with pytest.raises(OpenPermissionError, match="never allowed"):
            folder.named(name)
    assert not web.requests
    with pytest.raises(MissingFileError if trusted else OpenPermissionError):
        folder.named(str(local))


@given(
    st.lists(st.sampled_from([*"/\\.?#:@%", "..", "%2f", "Sub", "scan", "other.raw", "Data.raw"]))
)
def test_no_name_leads_out_of_the_folder(round_head, pieces):
    try:
        found = text(round_head(), "".join(pieces))
    except OpenError:
        return
    assert found.startswith("scan/")


def test_accents_in_either_unicode_form(web, tree):
    (tree / "scan/e\N{COMBINING ACUTE ACCENT}.raw").write_text("as macOS names it")
    for head in (tree / "scan/head", f"{web.url}/scan/head"):
        assert text(files_round(key_of(head)), "\xe9.raw") == "as macOS names it"


def test_index_pages_of_any_style(web, tree):
    links = (
        "<A class=x HREF='./Data.raw'>",
        f"<a href={web.url}/scan/head?sort=1>",
        f'<a href="/{tree.name}/scan/a&amp;b">',
        *(f'<a href="{x}">' for x in ("//[", "../other.raw", "%2e%2e", "Sub/x", "#top", "gone")),
    )
    (tree / "scan/a&b").touch()
    (tree / "scan/unlisted").touch()
    web.index = "\n".join(links)
    found = files_round(key_of(f"{web.url}/scan")).neighbours()
    assert [file.url.name for file in found] == ["Data.raw", "a&b", "head"]


def test_trust_ends_at_the_bucket(s3, bucket, options):
    s3.mkdir(other := uuid.uuid4().hex)
    s3.pipe({f"{bucket}/head": b"head", f"{other}/data": b"data"})
    folder = files_round(key_of(f"{bucket}/head", options, trusted=True))
    for name in (f"../{other}/data", f"/{other}/data", f"s3://{other}/data"):
        with pytest.raises(OpenError):
            folder.named(name)


def test_a_folder_that_cannot_be_listed(web, tree):
    web.fault = lambda request: 403 if request.path.endswith("/") else None
    folder = files_round(key_of(f"{web.url}/scan/head"))
    assert folder.neighbours() == [folder.main]
    assert text(folder, "Data.raw") == "scan/Data.raw"


def test_a_forbidden_neighbour_counts_if_it_may_be_a_part(web, tree):
    for name in ("a.dcm", "b.DCM"):
        (tree / "scan" / name).write_text(name)
    folder = files_round(key_of(f"{web.url}/scan/a.dcm"))
    web.fault = lambda request: 403 if request.path.endswith(".raw") else None
    assert len(folder.neighbours()) == 3
    web.fault = lambda request: 403 if request.path.endswith(".DCM") else None
    with pytest.raises(StoragePermissionError, match=r"b\.DCM"):
        folder.neighbours()


def test_a_copy_follows_its_file(web, tree):
    folder = files_round(key_of(f"{web.url}/scan/head"))
    for content in ("old", "newer"):
        (tree / "scan/Data.raw").write_text(content)
        assert folder.on_disk(folder.named("Data.raw")).read_text() == content


def test_absolute_paths_and_links_on_disk(tree):
    scan = tree / "scan"
    for name, target in {
        "near": "Data.raw",
        "far": "../other.raw",
        "up": "..",
        "loop": "loop",
    }.items():
        (scan / name).symlink_to(target)
    wary, trusting = (files_round(key_of(scan / "head", trusted=each)) for each in (False, True))
    for name in ("near", str(scan / "Data.raw"), "up/scan/Data.raw"):
        assert text(wary, name) == "scan/Data.raw"
    for name in ("far", "FAR", "up/other.raw", r"UP\other.raw", str(tree / "other.raw")):
        with pytest.raises(OpenPermissionError, match="trusted=True"):
            wary.named(name)
        assert text(trusting, name) == "other.raw"
    with pytest.raises(MissingFileError):
        wary.named("loop")


def test_letter_case_is_not_guessed_between_two_files(tree):
    (tree / "scan/data.RAW").write_text("twin")
    folder = files_round(key_of(tree / "scan/head"))
    assert (text(folder, "Data.raw"), text(folder, "data.RAW")) == ("scan/Data.raw", "twin")
    with pytest.raises(MissingFileError):
        folder.named("data.raw")


def test_a_header_that_is_a_link_has_two_folders(tree):
    (link := tree / "scan2/link").symlink_to("../scan/head")
    folder = files_round(key_of(link))
    assert text(folder, "Data.raw") == "scan/Data.raw"
    assert text(folder, "other.raw") == "scan2/other.raw"
    assert folder.on_disk(folder.main) == link
    with pytest.raises(OpenPermissionError):
        folder.named("../other.raw")
    with pytest.raises(MissingFileError):
        folder.named("absent.raw")
