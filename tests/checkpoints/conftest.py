import shutil

import pytest


@pytest.fixture
def copy(checkpoints, tmp_path):
    """Gives a tiny checkpoint that a test may change."""
    return lambda family: shutil.copytree(checkpoints[family], tmp_path / family)
