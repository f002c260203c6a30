"""A simulated Jetson's files, in a folder."""

import math
import random
import threading
import time
import uuid
from contextlib import contextmanager
from typing import NamedTuple

from dsa_edge.power.boards import find_board
from dsa_edge.power.model import SENSOR_LAG_S, BoardModel


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def jetson(root, module="p3767-0005-super", release="R36 (release), REVISION: 4.3"):
    files = {
        "proc/device-tree/compatible": f"nvidia,p3768-0000+{module}\0nvidia,{module[:10]}\0nvidia,tegra234\0",
        "proc/device-tree/model": "NVIDIA Jetson Developer Kit\0",
        "etc/nv_tegra_release": f"# {release}, GCID: 1, BOARD: generic, EABI: aarch64\n",
        "dev/nvmap": "",
    }
    return write(root, files)


class Kind(NamedTuple):
    module: str
    node: str
    steps: list
    modes: list  # the name, the GPU's cap in MHz and the mask, by id
    rails: dict  # by chip: each channel's label and its watts at rest


_ORIN_STEPS = list(range(306, 1021, 102))
_AGX_RAILS = {"VDD_GPU_SOC": 5.5, "VDD_CPU_CV": 1.2, "VIN_SYS_5V0": 4.5}
_AGX = Kind(
    "p3701-0005",
    "17000000.gpu",
    [*_ORIN_STEPS, 1122, 1224, 1300.5],
    [("MAXN", None, 0), ("MODE_15W", 408, 248), ("MODE_30W", 612, 240), ("MODE_50W", 816, 0)],
    {"ina3221/1-0040": _AGX_RAILS, "ina3221/1-0041": {"NC": 9, "VDDQ_VDD2_1V8AO": 0.4}},
)
KINDS = {
    "agx": _AGX,
    "nano": Kind(
        "p3767-0005-super",
        "17000000.gpu",
        _ORIN_STEPS,
        [("15W", 612, 240), ("25W", 918, 240), ("MAXN_SUPER", None, 240), ("7W", 408, 252)],
        {"ina3221/1-0040": {"VDD_IN": 4.55, "VDD_CPU_GPU_CV": 0.6, "VDD_SOC": 1.4}},
    ),
    "thor": Kind(
        "p3834-0008",
        "gpu-gpc-0",
        [315, 630, 945, 1260, 1386, 1575],
        [("MAXN", None, 64), ("120W", 1386, 64)],
        {"ina3221/2-0040": {"VDD_GPU": 3, "VDD_CPU_SOC_MSS": 6, "VIN_SYS_5V0": 5}, "ina238/2-0044": {"VIN": 21}},
    ),
}

# Like the real one, it writes the clocks before it records the mode. A file beside it makes it misbehave.
_NVPMODEL = """#!/bin/sh
cd "$(dirname "$0")/../.."
echo "$@" >> calls
[ -e hang ] && exec sleep 60
case $2 in {cases} esac
if [ -e reboot ]; then
  echo "NVPM WARN: DO YOU WANT TO REBOOT NOW? enter YES/yes to confirm:"
  read answer && touch rebooted
  echo "NVPM ERROR: bad input!"; exit 234
fi
echo {lowest} > {node}/min_freq; echo $top > {node}/max_freq
[ -e fail ] && echo "NVPM ERROR: Error writing 0 to tpc_pg_mask: 16" && exit 255
sleep 0.01
printf 'pmode:%04d' $2 > status.new && mv status.new var/lib/nvpmodel/status
"""


class SimulatedBoard:
    """Plain files where sysfs would be, and a script for nvpmodel. The clock runs at its upper limit."""

    def __init__(self, root, kind="agx", mode=0):
        self.root, self.kind, self._rails = root, KINDS[kind], {}
        self.node = root / "sys/class/devfreq" / self.kind.node
        jetson(root, self.kind.module)
        self._write_modes("GPU_PG_MASK" if kind == "thor" else "TPC_PG_MASK")
        write(self.node, {"available_frequencies": " ".join(str(round(mhz * 1e6)) for mhz in self.kind.steps) + "\n"})
        (self.node / "cur_freq").symlink_to("max_freq")
        for engine in ("15340000.vic", "gpu-nvd-0"):
            write(self.node.parent / engine, {"available_frequencies": "115200000 729600000\n"})
        for chip, rails in self.kind.rails.items():
            self._write_chip(chip, rails)
        for index, name in enumerate(("cpu-thermal", "gpu-thermal", "cv0-thermal")):
            trips = {"trip_point_0_type": "passive", "trip_point_0_temp": "99000", "type": f"{name}\n"}
            write(self.zone(index), {**trips, "trip_point_1_type": "critical", "trip_point_1_temp": "104500"})
        (self.zone(2) / "temp").mkdir()  # so that reading it fails, as a powered-down zone's does
        self.set_temperature(45)
        self.boot(mode)

    @property
    def limits(self):
        return tuple(int((self.node / name).read_text() or 0) / 1e6 for name in ("min_freq", "max_freq"))

    @property
    def mode(self):
        return self.kind.modes[int((self.root / "var/lib/nvpmodel/status").read_text()[6:])][0]

    @property
    def state(self):
        return self.mode, self.limits

    def zone(self, index):
        return self.root / f"sys/class/thermal/thermal_zone{index}"

    def boot(self, mode):
        write(self.root, {"proc/sys/kernel/random/boot_id": str(uuid.uuid4())})
        self.set_mode(mode)

    def set_mode(self, mode):
        self.set_limits(self.kind.steps[0], self.kind.modes[mode][1] or self.kind.steps[-1])
        _replace(self.root / "var/lib/nvpmodel/status", f"pmode:{mode:04d}")

    def set_limits(self, low, high):
        write(self.node, {"min_freq": f"{round(low * 1e6)}\n", "max_freq": f"{round(high * 1e6)}\n"})

    def set_temperature(self, celsius):
        for index in (0, 1):
            _replace(self.zone(index) / "temp", round(1e3 * celsius) - 500 * index)

    def set_watts(self, rail, watts):
        """None breaks the sensor."""
        path, scale = self._rails[rail]
        _replace(path, "" if watts is None else round(watts * scale))

    @contextmanager
    def drawing(self, busy=lambda: True):
        """While it lasts, an AGX Orin's sensors follow the board model, with its lag and some noise."""
        model, noise, stop = BoardModel.of(find_board("agx-orin-64")), random.Random(0), threading.Event()

        def follow():
            sensed = 0
            while not stop.wait(0.02):
                true = model.decode_watts(self.limits[1] or 306) * busy()
                sensed += (true - sensed) * (1 - math.exp(-0.02 / SENSOR_LAG_S))
                self.set_watts("VDD_GPU_SOC", _AGX_RAILS["VDD_GPU_SOC"] + sensed + noise.gauss(0, 0.03))
                self.set_temperature(noise.gauss(45, 0.1))

        thread = threading.Thread(target=follow)
        thread.start()
        try:
            yield self
        finally:
            stop.set()
            thread.join()

    def _write_modes(self, mask_name):
        conf = "# < POWER_MODEL ID=9 NAME=SAMPLE >\n<PARAM TYPE=CLOCK NAME=EMC >\nMAX_FREQ /sys/emc\n"
        cases = ""
        for number, (name, mhz, mask) in enumerate(self.kind.modes):
            conf += f"< POWER_MODEL ID={number} NAME={name} >\nGATING {mask_name} {mask}\nGPU MIN_FREQ 0\n"
            conf += f"GPU MAX_FREQ {round(mhz * 1e6) if mhz else -1}  # Hz\nEMC MAX_FREQ 0\n\n"
            cases += f"{number}) top={round(1e6 * (mhz or self.kind.steps[-1]))};; "
        program = _NVPMODEL.format(cases=cases, lowest=round(1e6 * self.kind.steps[0]), node=self.node)
        write(self.root, {"etc/nvpmodel.conf": conf + "< PM_CONFIG DEFAULT=1 >\n", "usr/sbin/nvpmodel": program})
        (self.root / "usr/sbin/nvpmodel").chmod(0o755)

    def _write_chip(self, chip, rails):
        driver, address = chip.split("/")
        folder = self.root / "sys/bus/i2c/drivers" / chip / "hwmon/hwmon3"
        write(folder.parent.parent, {"name": f"{driver}\n"})
        (self.root / "sys/bus/i2c/devices").mkdir(exist_ok=True)
        (self.root / "sys/bus/i2c/devices" / address).symlink_to(folder.parent.parent)
        for channel, (name, watts) in enumerate(rails.items(), 1):
            if driver == "ina238":
                self._rails[name] = folder / "power1_input", 1e6
            else:
                write(folder, {f"in{channel}_label": f"{name}\n", f"in{channel}_input": "5000\n"})
                self._rails[name] = folder / f"curr{channel}_input", 200
            self.set_watts(name, watts)


def _replace(path, value):
    """sysfs never shows half a value."""
    staged = write(path.parent, {f".{path.name}": f"{value}\n"}) / f".{path.name}"
    staged.replace(path)


def eventually(condition, patience_s=60):
    """What `condition` returns, once that is true."""
    deadline = time.monotonic() + patience_s
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return found
