import pytest

import small_models as families


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return lambda name: (
        str(root / name) if (root / name).exists() else families.saved(root / name, getattr(families, name))
    )
