"""The Containerfile under buildah, and its image under runc as the DaemonSet would run it: see docs/fleet.md.

Run it as root from the source folder, with PYTHONPATH=. for the tests' simulated board. ROOTFS is a Debian or Ubuntu
tree that has the kit's Python as /opt/python/bin/python3. The images are kept apart from this machine's, and deleted.
"""

import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import yaml
from checking import background, check, run, wait_until
from manifests import MANIFESTS

from dsa_edge.cli.options import PATH
from dsa_edge.power.hardware.sysfs import in_root
from tests.support.jetson import SimulatedBoard


@click.command()
@click.argument("rootfs", type=PATH)
@click.argument("kit", type=PATH)
def main(rootfs: Path, kit: Path) -> None:
    """Build KIT's image on ROOTFS in Ubuntu's place, and run it as the DaemonSet would, on a simulated board's CPU."""
    pod = yaml.safe_load((MANIFESTS / "base/daemonset.yaml").read_text())["spec"]["template"]["spec"]
    [container] = pod["containers"]
    # As the component `governor` does, but with a cap that the board passes even at rest.
    container["args"].append("--power=cap:watts=2")
    container["volumeMounts"][0]["readOnly"] = False
    with TemporaryDirectory() as name:
        work = Path(name)
        buildah = ["buildah", f"--root={work}/storage", f"--runroot={work}/run", "--storage-driver=vfs"]
        base = run(*buildah, "from", "scratch").strip()
        run(*buildah, "add", base, rootfs, "/")
        run(*buildah, "config", "--env=PATH=/usr/sbin:/usr/bin", "--env=PYTHON=/opt/python/bin/python3", base)
        run(*buildah, "commit", "--rm", base, "base")
        options = "--isolation=chroot", "--pull=never", "--build-arg=BASE=localhost/base", "--tag=built"
        run(*buildah, "build", *options, f"--file={MANIFESTS.parent}/Containerfile", kit)
        config = json.loads(run(*buildah, "inspect", "--type=image", "built"))["OCIv1"]["config"]
        root = run(*buildah, "mount", run(*buildah, "from", "--pull=never", "built").strip()).strip()

        board, runc = SimulatedBoard(work / "board"), ["runc", f"--root={work}/runc"]
        top, words = (board.node / "max_freq").read_text(), [*config["Entrypoint"], *container["args"]]
        run(*runc, "spec", f"--bundle={work}")
        spec = json.loads((work / "config.json").read_text())
        spec["root"] = {"path": root, "readonly": container["securityContext"]["readOnlyRootFilesystem"]}
        spec["process"] |= {"terminal": False, "capabilities": {}, "noNewPrivileges": True}
        spec["process"]["args"] = ["onnxruntime" if word == "cuda" else word for word in words]
        spec["process"]["env"] = [*config["Env"], "DSA_EDGE_ROOT=/host", "DSA_EDGE_API_KEY=a $key"]
        spec["mounts"] += list(_mounts(pod, board.root, work))
        (work / "config.json").write_text(json.dumps(spec))
        with background(work / "log", *runc, "run", f"--bundle={work}", work.name) as process:
            try:
                wait_until(lambda: "Serving on" in (work / "log").read_text() or process.poll() is not None, "the pod")
                click.echo((work / "log").read_text().strip())
                reply = json.loads(run(*runc, "exec", work.name, *container["startupProbe"]["exec"]["command"]))
                check(reply["usage"]["completion_tokens"], f"the startup probe's answer: {reply['system_fingerprint']}")
                wait_until(lambda: (board.node / "max_freq").read_text() != top, "the governor to lower the clock")
                run(*runc, "kill", work.name, "TERM")
                ended = process.wait(pod["terminationGracePeriodSeconds"]), (board.node / "max_freq").read_text()
                check(ended == (0, top), "it lowers the clock, and on SIGTERM restores that and exits 0")
            finally:
                subprocess.run([*runc, "delete", "--force", work.name], capture_output=True)


def _mounts(pod: Any, board: Path, work: Path) -> Iterator[dict[str, Any]]:
    """The pod's volumes as runc takes them, with the simulated board as the host."""
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in pod["containers"][0]["volumeMounts"]:
        volume = volumes[mount["name"]]
        source = in_root(board, volume["hostPath"]["path"]) if "hostPath" in volume else work / mount["name"]
        if not source.exists():
            source.mkdir(parents=True)
        if "configMap" in volume:
            shutil.copy(MANIFESTS / "power.yaml", source)
        options = ["rbind", "ro" if mount.get("readOnly") else "rw"]
        yield {"destination": mount["mountPath"], "source": str(source), "type": "bind", "options": options}


if __name__ == "__main__":
    main()
