"""That the manifests agree with the rest of the product."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from dsa_edge.power.dvfs.policy import load_policy
from dsa_edge.power.hardware.boards import board_names, find_board
from dsa_edge.power.hardware.jetson import open_jetson
from dsa_edge.power.hardware.sysfs import in_root
from tests.support.manual import ROOT, parse

FOLDER = ROOT / "devices/kubernetes"


def load(name):
    return yaml.safe_load((FOLDER / name).read_text())


POD = load("base/daemonset.yaml")["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]


@pytest.mark.parametrize("name", board_names())
def test_each_board_has_a_daemonset_with_an_image_that_it_can_run(name):
    overlay = load(f"boards/{name}/kustomization.yaml")
    assert f"boards/{name}" in load("kustomization.yaml")["resources"] and overlay["nameSuffix"] == f"-{name}"
    assert yaml.safe_load(overlay["patches"][0]["patch"])[0]["value"] == {"dsa-edge/board": name}
    assert overlay["images"][0]["newName"] == f"dsa-edge-jetpack{6 if find_board(name).arch == 'sm_87' else 7}"


def test_the_pod_s_command_parses_and_has_time_to_drain():
    values = parse(CONTAINER["args"], whole=True)
    assert values["port"] == CONTAINER["ports"][0]["containerPort"]
    assert POD["terminationGracePeriodSeconds"] > values["drain_s"] + 15


def test_a_pod_needs_the_gpu_and_governs_only_with_the_component():
    [image_command] = re.findall(r"^CMD (.*)$", (ROOT / "devices/Containerfile").read_text(), re.MULTILINE)
    for words in (CONTAINER["args"], json.loads(image_command)):
        values = parse(words, whole=True)
        assert (values["power"], values["backend"]) == (None, "cuda")
    assert "components" not in load("kustomization.yaml")
    assert CONTAINER["volumeMounts"][0] == {"name": "sys", "mountPath": "/host/sys", "readOnly": True}
    change, _, mount = yaml.safe_load(load("governor/kustomization.yaml")["patches"][0]["patch"])
    assert mount["path"].endswith("/volumeMounts/0/readOnly") and mount["value"] is False
    power = parse([*CONTAINER["args"], change["value"]], whole=True)["power"]
    assert load_policy(str(FOLDER / Path(power).name)).target_share == 0.8


def test_a_pod_first_checks_the_bundle_that_it_will_serve():
    [check] = POD["initContainers"]
    checked, served = (parse(container["args"], whole=True) for container in (check, CONTAINER))
    assert (
        checked == {"bundle": served["bundle"], "backend": served["backend"]} and check["image"] == CONTAINER["image"]
    )


def test_the_governor_finds_the_whole_board_in_the_paths_that_are_mounted(board, tmp_path):
    volumes = {volume["name"]: volume["hostPath"]["path"] for volume in POD["volumes"] if "hostPath" in volume}
    for mount in CONTAINER["volumeMounts"]:
        if mount["name"] in volumes and (source := in_root(board.root, volumes[mount["name"]])).exists():
            (target := tmp_path / "pod" / mount["mountPath"][1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copytree(source, target, symlinks=True) if source.is_dir() else shutil.copy(source, target)
    inside, outside = (open_jetson(root, wait_s=0) for root in (tmp_path / "pod/host", board.root))
    assert inside.profile == outside.profile and inside.nvpmodel.current() == outside.nvpmodel.current() is not None
    assert inside.clock.steps == outside.clock.steps and inside.sensors.watts() == outside.sensors.watts()
    assert (inside.root / "proc/sys/kernel/random/boot_id").exists()
