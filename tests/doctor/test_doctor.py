import json
import os
import sys
from types import SimpleNamespace

import pytest

from dsa_edge.backends import select
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.tensorrt import library
from dsa_edge.doctor import machine
from dsa_edge.doctor.report import Redactor
from dsa_edge.errors import DsaEdgeError
from tests.support.jetson import jetson, write

SYSTEM_JTOP = {"usr/local/lib/python3.10/dist-packages/jetson_stats-4.3.2.dist-info/METADATA": "Version: 4.3.2\n"}
SOCKET = {"run/jtop.sock": ""}


def says(finding, status, text):
    assert finding.status == status
    assert text in f"{finding.detail} {finding.fix}"
    assert finding.fix or status in ("ok", "skipped")


def test_the_board(tmp_path):
    says(machine.check_board(tmp_path), "skipped", "not a Jetson")
    says(machine.check_board(jetson(tmp_path)), "ok", "Orin Nano 8 GB Super, 8 SMs")
    says(machine.check_board(jetson(tmp_path, "p3668-0001")), "warning", "no profile")


@pytest.mark.parametrize(
    ("release", "status", "text"),
    [
        ("R36 (release), REVISION: 4.7", "ok", "JetPack 6.2.1, Jetson Linux 36.4.7"),
        ("R39 (release), REVISION: 2.1", "ok", "JetPack 7.2"),
        ("R41 (release), REVISION: 1.0", "ok", "Jetson Linux 41.1.0"),
        ("R36 (release), REVISION: 3.0", "fault", "Flash JetPack 6.1"),
        ("R35 (release), REVISION: 3.1", "fault", "too old"),
        ("", "warning", "names no release"),
    ],
)
def test_jetpack(tmp_path, release, status, text):
    says(machine.check_jetpack(jetson(tmp_path, release=release)), status, text)


def test_a_full_page_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: SimpleNamespace(total=8e9, available=6e9, free=2e8))
    says(machine.check_memory(tmp_path), "ok", "6,000 MB available")
    says(machine.check_memory(jetson(tmp_path)), "warning", "drop_caches")


def test_permissions(tmp_path, monkeypatch):
    write(jetson(tmp_path), SYSTEM_JTOP | SOCKET)
    assert [finding.status for finding in machine.check_permissions(tmp_path)] == ["ok", "ok"]
    monkeypatch.setattr(os, "access", lambda *_: False)
    device, cache = machine.check_permissions(tmp_path)
    says(device, "fault", "usermod -aG video")
    says(cache, "warning", "DSA_EDGE_CACHE")
    says(machine.check_jtop(tmp_path), "warning", "usermod -aG jtop")


@pytest.mark.parametrize(
    ("nvmap", "control", "denied"), [(0o440, 0o660, None), (0o400, 0o660, "nvmap"), (0o440, 0o640, "ctrl")]
)
def test_the_group_video_reads_nvmap_and_writes_the_other_devices(tmp_path, monkeypatch, nvmap, control, denied):
    modes = {"dev/nvmap": nvmap, "dev/nvgpu/igpu0/ctrl": control}
    monkeypatch.setattr(machine, "_OWN_ROOT", write(tmp_path, dict.fromkeys(modes, "")))
    for name, mode in modes.items():
        (tmp_path / name).chmod(mode)
    monkeypatch.setattr(os, "access", lambda path, wanted: (path.stat().st_mode >> 3) & wanted == wanted)
    finding = next(machine.check_permissions(tmp_path))
    says(finding, "fault" if denied else "ok", denied or "can open")


def test_no_gpu_is_a_fault_only_on_a_jetson(tmp_path, monkeypatch):
    monkeypatch.setattr(select, "why_no_cuda", lambda: "no NVIDIA driver was found")
    says(machine.check_cuda(tmp_path), "warning", "on the CPU")
    says(machine.check_cuda(jetson(tmp_path)), "fault", "'jetson' extra")


def test_bindings_that_are_absent_or_hidden_from_the_venv(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "find_spec", lambda _: None)
    says(machine.check_tensorrt(jetson(tmp_path)), "warning", "apt install python3-libnvinfer")
    write(tmp_path, {"usr/lib/python3.10/dist-packages/tensorrt/__init__.py": ""})
    says(machine.check_tensorrt(tmp_path), "fault", "--system-site-packages")
    says(machine.check_tensorrt(tmp_path), "fault", "apt install python3-venv")


def test_the_advice_of_bindings_that_do_not_load_is_passed_on_alone(tmp_path, monkeypatch):
    def load():
        raise DsaEdgeError("libnvdla_compiler.so is missing. Run `sudo apt install nvidia-l4t-dla-compiler`.")

    monkeypatch.setattr(library, "load", load)
    finding = machine.check_tensorrt(jetson(tmp_path))
    says(finding, "fault", "apt install nvidia-l4t-dla-compiler")
    assert "--backend cuda" in finding.fix and not any(word in finding.fix for word in ("JetPack", "install"))


def test_pip_is_told_to_change_a_managed_python_only_outside_a_venv(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "installed", lambda _: "1.23.2")
    monkeypatch.setattr(machine.sysconfig, "get_path", lambda _: write(tmp_path, {"EXTERNALLY-MANAGED": ""}))
    for prefix, needed in ((sys.base_prefix, True), ("/a/venv", False)):
        monkeypatch.setattr(sys, "prefix", prefix)
        assert ("--break-system-packages" in machine.check_onnxruntime().fix) == needed


def test_two_onnxruntimes(monkeypatch):
    monkeypatch.setattr(machine, "installed", lambda _: "1.23.2")
    says(machine.check_onnxruntime(), "fault", "pip uninstall")


def test_a_module_built_for_another_numpy(tmp_path, monkeypatch):
    write(tmp_path, {"cv2.py": "raise ImportError('numpy.core.multiarray failed to import')"})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(machine, "_NUMPY_USERS", ["json", "cv2"])
    monkeypatch.setattr(machine, "installed", lambda _: "2.2.6")
    (finding,) = machine.check_numpy()
    says(finding, "fault", "cv2 does not load with NumPy 2.2.6")
    assert f"{sys.executable} -m pip install" in finding.fix and "numpy<2" in finding.fix


@pytest.mark.parametrize(
    ("files", "client", "status", "text"),
    [
        ({}, None, "warning", "pip3 install jetson-stats"),
        (SYSTEM_JTOP, "4.3.2", "warning", "systemctl restart jtop"),
        (SYSTEM_JTOP | SOCKET, "7.2.2", "warning", "jetson-stats==4.3.2"),
        (SYSTEM_JTOP | SOCKET, "4.3.1", "ok", "service 4.3.2, client 4.3.1"),
    ],
)
def test_jtop(tmp_path, monkeypatch, files, client, status, text):
    monkeypatch.setattr(machine, "installed", lambda _: client)
    says(machine.check_jtop(write(jetson(tmp_path), files)), status, text)


@pytest.mark.parametrize(("release", "flag"), [("R36", ""), ("R38", "--break-system-packages "), ("R39", "--break-")])
def test_jtop_is_installed_as_each_jetpack_s_pip_allows(tmp_path, release, flag):
    finding = machine.check_jtop(jetson(tmp_path, release=f"{release} (release), REVISION: 2.0"))
    says(finding, "warning", f"sudo apt install python3-pip && sudo pip3 install {flag or 'jetson-stats'}")


@pytest.mark.parametrize(("members", "status"), [("nvidia", "warning"), ("nvidia,dsa-edge", "ok")])
def test_the_service_s_user_needs_the_group_jtop(tmp_path, monkeypatch, members, status):
    monkeypatch.setattr(machine, "installed", lambda _: "4.3.2")
    accounts = {"etc/passwd": "dsa-edge:x:998:998::/:/bin/sh\n", "etc/group": f"jtop:x:1001:{members}\n"}
    finding = machine.check_jtop(write(jetson(tmp_path), SYSTEM_JTOP | SOCKET | accounts))
    says(finding, status, "usermod -aG jtop dsa-edge" if status == "warning" else "service 4.3.2")


@pytest.fixture
def _no_numpy_probes(monkeypatch):
    """They take a second, and the test of a sound bundle runs them."""
    monkeypatch.setattr(machine, "_NUMPY_USERS", ())


def report(command, *words):
    result = command("doctor", *words, "--json")
    parsed = json.loads(result.stdout)
    assert result.exit_code == (0 if parsed["ok"] else 1)
    return parsed["ok"], {finding["check"]: finding for finding in parsed["findings"]}


def test_a_sound_bundle_passes_and_is_timed(command, bundle):
    ok, findings = report(command, bundle.path)
    figures = findings["onnxruntime back end"]["figures"]
    assert ok and figures["kl"] < 1e-3 and figures["rate_error"] < 0.005 and figures["tokens_per_s"] > 0


@pytest.mark.usefixtures("_no_numpy_probes")
def test_a_back_end_that_computes_wrongly_is_a_fault(command, bundle, monkeypatch):
    run_head = OrtBackend._run_head
    monkeypatch.setattr(OrtBackend, "_run_head", lambda *given: (2 * run_head(*given)[0], run_head(*given)[1]))
    ok, findings = report(command, bundle.path)
    assert not ok and findings["onnxruntime back end"]["status"] == "fault"


@pytest.mark.usefixtures("_no_numpy_probes")
def test_a_damaged_bundle_is_in_the_report(command, bundle_copy):
    (bundle_copy / "weights.bin").write_bytes(b"")
    ok, findings = report(command, bundle_copy)
    assert not ok and "weights.bin has 0 bytes" in findings["bundle"]["detail"]


@pytest.mark.usefixtures("_no_numpy_probes")
def test_the_json_for_a_bug_report_names_no_private_path(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "ada"))
    monkeypatch.setenv("DSA_EDGE_CACHE", str(tmp_path / "ada/cache"))
    findings = report(command, tmp_path / "ada/secret-project")[1]
    assert findings["bundle"]["detail"].startswith("<bundle> is not a bundle")
    assert not [text for text in (str(tmp_path / "ada"), sys.executable) if text in json.dumps(findings)]
    assert Redactor({})("~/secret-project/model, recipe") == "<private path>, recipe"


@pytest.mark.usefixtures("_no_numpy_probes")
def test_in_a_container_the_board_is_the_host_s_and_the_gpu_s_files_are_its_own(board, command, tmp_path, monkeypatch):
    (board.root / "dev/nvmap").unlink()
    monkeypatch.setattr(machine, "_OWN_ROOT", write(tmp_path / "container", {"dev/nvmap": ""}))
    findings = report(command)[1]
    assert findings["board"]["figures"] == {"profile": "agx-orin-64"} and "JetPack 6.2" in findings["jetpack"]["detail"]
    assert findings["gpu access"]["status"] == "ok"
    (tmp_path / "container/dev/nvmap").unlink()
    assert "--runtime nvidia" in report(command)[1]["gpu access"]["fix"]
