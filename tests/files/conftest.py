import numpy as np
import pytest

from tests.files.writers import NAME, mxcheck, mxcheck_json, save, store


@pytest.fixture
def compare(tmp_path, capsys):
    """Each side is a path, a dict of arrays, an original, or (an MXArray, its container)."""

    def written(name, side):
        if isinstance(side, tuple):
            return store(tmp_path / name, *side)
        side = {NAME: side} if isinstance(side, np.ndarray) else side
        return save(tmp_path / name, side) if isinstance(side, dict) else side

    def run(first, second, *options, as_json=True):
        command = mxcheck_json if as_json else mxcheck
        return command(capsys, "compare", written("first", first), written("second", second), *options)

    return run
