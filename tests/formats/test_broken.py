"""A broken TIFF file gives an error that names it and the cause, in little memory."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import tifffile

from tests.support import ROOT, broken, files


def outcomes_of(paths):
    command = [sys.executable, "-m", "tests.support.broken", *paths]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("broken")
    paths = [files.fresh(folder) for _ in broken.CASES]
    for path, (write, _) in zip(paths, broken.CASES.values(), strict=True):
        write(path)
    return dict(zip(broken.CASES, zip(paths, outcomes_of(paths), strict=True), strict=True))


@pytest.mark.parametrize("case", broken.CASES)
def test_the_error_names_the_file_and_the_cause(outcomes, case):
    path, message = outcomes[case]
    assert message.startswith(str(path)), message
    assert re.search(broken.CASES[case][1], message.removeprefix(str(path))), message


@pytest.mark.slow
def test_mutated_directories(tmp_path):
    rng, paths, pixels = np.random.default_rng(0), [], files.picture(40, 50)
    kinds = [{"compression": "lzw", "predictor": True}, {"tile": (16, 16)}, {"bigtiff": True}]
    kinds += [{"compression": "jpeg", "tile": (32, 32)}, {"imagej": True}, {"ome": True}]
    for options in kinds:
        tifffile.imwrite(tmp_path / "a.tif", np.stack([pixels, pixels]), **options)
        for _ in range(60):
            data = np.fromfile(tmp_path / "a.tif", "u1")
            data[rng.integers(4, 330, 2)] = rng.choice([0, 1, 3, 16, 127, 255], 2)
            paths.append(files.fresh(tmp_path))
            data.tofile(paths[-1])
    found = outcomes_of(paths)
    assert not [
        (path.name, message)
        for path, message in zip(paths, found, strict=True)
        if message != "no error" and not message.startswith(str(path))
    ]
    assert 30 < found.count("no error") < 330
