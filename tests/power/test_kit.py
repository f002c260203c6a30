"""The kit's script, with a stand-in for the tools that need a network. .ci/device-install runs the real ones."""

import os
import subprocess
from pathlib import Path

from tests.support.jetson import write

ROOT = Path(__file__).parents[2]
_TOOLS = """#!/bin/sh
case $1 in
  -m) mkdir -p "$3/bin" && cp "$0" "$3/bin/pip" && cp "$0" "$3/bin/uv" ;;
  build) mkdir "$6" && touch "$6/dsa_edge-0.whl" ;;
  pip) cat ;;
esac
"""


def make_kit(folder, python):
    write(folder, {"bin/python3": python, "bundle/manifest.json": "{}"})
    (folder / "bin/python3").chmod(0o755)
    words = ["bash", ROOT / "devices/make-kit.sh", folder / "bundle", folder / "kit", "6"]
    environment = os.environ | {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(words, env=environment, capture_output=True, text=True)


def test_the_kit_holds_the_service_s_files_beside_its_installer(tmp_path):
    assert make_kit(tmp_path, _TOOLS).returncode == 0 and (tmp_path / "kit/install.sh").exists()
    assert (tmp_path / "kit/Containerfile").read_bytes() == (ROOT / "devices/Containerfile").read_bytes()
    for name in ("dsa-edge.service", "99-dsa-edge.rules", "dsa-edge.tmpfiles"):
        assert (tmp_path / "kit/power" / name).read_bytes() == (ROOT / "power" / name).read_bytes()


def test_the_kit_keeps_modes_and_inner_links_and_copies_what_lies_outside(tmp_path):
    write(tmp_path, {"bundle/secret": "mine", "rules.yaml": "outside"})
    (tmp_path / "bundle/secret").chmod(0o600)
    (tmp_path / "bundle/latest").symlink_to(".")
    (tmp_path / "bundle/my rules.yaml").symlink_to("../rules.yaml")
    assert make_kit(tmp_path, _TOOLS).returncode == 0
    bundle = tmp_path / "kit/bundle"
    assert (bundle / "secret").stat().st_mode & 0o777 == 0o600 and (bundle / "latest").readlink() == Path()
    assert (bundle / "my rules.yaml").read_text() == "outside" and not (bundle / "my rules.yaml").is_symlink()


def test_links_that_lead_back_into_the_bundle_or_nowhere_stay_links(tmp_path):
    write(tmp_path, {"bundle/profiles/site.npz": "mine"})
    links = {
        "latest": tmp_path / "bundle",
        "profiles/up": "..",
        "profiles/my default.npz": "../../bundle/profiles/site.npz",
        "rules.yaml": tmp_path / "only on the board",
    }
    for name, text in links.items():
        (tmp_path / "bundle" / name).symlink_to(text)
    assert make_kit(tmp_path, _TOOLS).returncode == 0
    bundle = (tmp_path / "kit/bundle").rename(tmp_path / "moved")
    leads = [bundle, bundle, bundle / "profiles/site.npz", tmp_path / "only on the board"]
    assert [(bundle / name).resolve() for name in links] == leads


def test_a_link_to_a_folder_that_holds_the_bundle_is_refused(tmp_path):
    (tmp_path / "bundle").mkdir()
    (tmp_path / "bundle/models").symlink_to("..")
    result = make_kit(tmp_path, _TOOLS)
    assert result.returncode == 1 and "bundle/models leads to" in result.stderr
    assert not list(tmp_path.glob("kit*"))


def test_a_python_without_venv_is_named(tmp_path):
    result = make_kit(tmp_path, "#!/bin/sh\nexit 1\n")
    assert result.returncode == 1 and "apt install python3-venv" in result.stderr
    assert not list(tmp_path.glob("kit*"))
