import shutil

import pytest

from dsa_edge.bundle.store import open_bundle
from dsa_edge.export.adapter import add_adapter
from tests.support.adapters import save_adapter

NAMES = ["one", "two", "three"]


@pytest.fixture(scope="session")
def with_adapters(tmp_path_factory, bundle, checkpoint):
    """The usual tiny bundle, with three adapters of different ranks. Their PEFT folders lie beside it."""
    folder = tmp_path_factory.mktemp("adapters")
    opened = open_bundle(shutil.copytree(bundle.path, folder / "bundle"))
    for seed, name in enumerate(NAMES):
        modules = {"target_modules": "all-linear"} if seed == 1 else {}
        save_adapter(checkpoint, folder / name, seed=seed, size=0.1, r=4 + 8 * seed, **modules)
        add_adapter(opened, name, str(folder / name))
    return opened


@pytest.fixture
def own_copy(with_adapters, tmp_path):
    return open_bundle(shutil.copytree(with_adapters.path, tmp_path / "bundle"))
