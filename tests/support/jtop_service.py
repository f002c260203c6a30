"""jetson-stats' real service, on a simulated board: `python -m tests.support.jtop_service ROOT`."""

import grp
import os
import sys
from pathlib import Path

from tests.support.jetson import write

_GPU = {"device/load": "0", "device/of_node/name": "gpu", "governor": "nvhost_podgov"}


def main(root):
    os.environ["JTOP_TESTING"] = "1"
    from jtop import service
    from jtop.core import config

    write(root / "sys/class/devfreq/17000000.gpu", _GPU)
    write(root / "sys", {"stat": "cpu 1 0 1 1 0 0 0 0 0 0\n", "devices/system/cpu/.keep": ""})
    for name in ("CPU", "GPU", "Process", "Memory", "Engine", "Power", "Fan"):  # each has /fake_sys built in
        start = getattr(service, f"{name}Service").__init__
        moved = [c.replace("/fake_sys", f"{root}/sys") if isinstance(c, str) else c for c in start.__code__.co_consts]
        start.__code__ = start.__code__.replace(co_consts=tuple(moved))
    (root / "run").mkdir(exist_ok=True)
    service.JTOP_PIPE, service.JTOP_USER = str(root / "run/jtop.sock"), grp.getgrgid(os.getgid()).gr_name
    service.get_hardware = dict
    config.get_config_service = lambda *_: str(root / "jtop")
    real_uid, os.getuid = os.getuid, lambda: 0  # it asks for root, which these files do not need
    server = service.JtopServer(force=True)
    os.getuid = real_uid
    server.loop_for_ever()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
