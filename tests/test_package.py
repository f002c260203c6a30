import ast
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
RUNNING = {"runtime", "backends", "bundle", "ops", "description"}
MAY_IMPORT = {
    "description": set(),
    "ops": {"description"},
    "bundle": {"ops", "description"},
    "backends": {"bundle", "ops", "description"},
    "power": set(),
    "runtime": {*RUNNING, "power"},
    "lora": set(),
    "evaluate": {*RUNNING, "power", "lora"},
    "doctor": {*RUNNING, "evaluate", "power"},
    "export": {*RUNNING, "evaluate", "lora"},
    "serve": {*RUNNING, "power"},
    "deploy": {*RUNNING, "evaluate", "power"},
    "watch": RUNNING,
    "cli": {*RUNNING, "deploy", "serve", "watch", "doctor", "power", "export", "evaluate"},
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the sdist, as a release would be."""
    folder = tmp_path_factory.mktemp("package")
    ignored = shutil.ignore_patterns(".*", "bundles", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignored)
    subprocess.run(
        [sys.executable, "-m", "build", "-n", "-o", folder, folder / "source"], check=True, capture_output=True
    )
    return next(folder.glob("*.whl"))


def test_the_wheel_carries_the_four_folders(wheel):
    shipped = {name.removeprefix("dsa_edge/data/") for name in zipfile.ZipFile(wheel).namelist() if "/data/" in name}
    folders = ("export", "plugins", "power", "devices")
    files = [path for folder in folders for path in (ROOT / folder).iterdir() if path.name != "kubernetes"]
    assert shipped == {str(path.relative_to(ROOT)) for path in files}


def test_the_wheel_carries_the_page_and_the_request_policies(wheel):
    wanted = {str(path.relative_to(ROOT)) for path in ROOT.glob("dsa_edge/serve/p*/*.*")}
    assert wanted and wanted <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.slow
def test_the_wheel_exports_and_runs_outside_the_checkout(wheel, checkpoint, recipe, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")

    def python(*words):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output([sys.executable, *words], cwd=tmp_path, env=environment, text=True)

    assert python("-c", "import dsa_edge; print(dsa_edge.__file__)").startswith(str(tmp_path / "site"))
    python("-m", "dsa_edge", "export", checkpoint, "-o", "out", "--recipe", recipe)
    assert '"completion_tokens": 5' in python("-m", "dsa_edge", "run", "out", "Hi", "--max-tokens", "5", "--json")


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_point_one_way(package):
    for path in (ROOT / "dsa_edge" / package).rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        ours = {module.split(".")[1] for module in modules if module.startswith("dsa_edge.")} & set(MAY_IMPORT)
        assert ours <= MAY_IMPORT[package] | {package}, path
        if package not in ("export", "lora") and path.name != "reference.py":
            assert not {module.split(".")[0] for module in modules} & {"torch", "transformers"}, path
