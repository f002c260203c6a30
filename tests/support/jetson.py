"""A simulated Jetson's files, in a folder, with the links that a real one has."""

import math
import os
import random
import threading
import time
import uuid
from contextlib import contextmanager
from unittest.mock import patch

from dsa_edge.power.hardware.boards import find_board
from dsa_edge.power.hardware.sysfs import in_root
from dsa_edge.power.model import SENSOR_LAG_S, BoardModel
from tests.support.jetson_kinds import AGX_RAILS, KINDS, MEMORY_FILES, NVPMODEL


def write(root, files):
    """Links resolve inside `root`, so nothing is written to this machine's own /etc or /sys."""
    for name, text in files.items():
        path = in_root(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return root


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def jetson(root, module="p3767-0005-super", release="R36 (release), REVISION: 4.3"):
    link(root / "proc/device-tree", "/sys/firmware/devicetree/base")
    files = {
        "proc/device-tree/compatible": f"nvidia,p3768-0000+{module}\0nvidia,{module[:10]}\0nvidia,tegra234\0",
        "proc/device-tree/model": "NVIDIA Jetson Developer Kit\0",
        "etc/nv_tegra_release": f"# {release}, GCID: 1, BOARD: generic, EABI: aarch64\n",
        "dev/nvmap": "",
    }
    return write(root, files)


class SimulatedBoard:
    """Plain files where sysfs would be, and a script for nvpmodel. The clock runs at its upper limit."""

    def __init__(self, root, kind="agx", mode=0):
        self.root, self.kind, self._rails, self._confs = root, KINDS[kind], {}, {}
        jetson(root, self.kind.module)
        steps = {"available_frequencies": " ".join(str(round(mhz * 1e6)) for mhz in self.kind.steps) + "\n"}
        self.node = self._add("devfreq", self.kind.node, f"platform/{self.kind.device}", steps)
        (self.node / "cur_freq").symlink_to("max_freq")
        for engine in ("15340000.vic", "gpu-nvd-0"):
            self._add("devfreq", engine, f"platform/{engine}", {"available_frequencies": "115200000 729600000\n"})
        self.memory_file, *_ = [self._write_memory(name) for name in self.kind.memory_files]
        for chip, rails in self.kind.rails.items():
            self._write_chip(chip, rails)
        self._write_thermal()
        link(root / "etc/nvpmodel.conf", f"/etc/nvpmodel/nvpmodel_{self.kind.module.replace('-', '_')}.conf")
        self.write_conf("/etc/nvpmodel.conf", self.kind.modes)
        write(root, {"usr/sbin/nvpmodel": NVPMODEL.format(node=self.node, memory=self.memory_file)})
        (root / "usr/sbin/nvpmodel").chmod(0o755)
        self.boot(mode)

    @property
    def limits(self):
        """As they were last written. A program reads them back through `kernel`."""
        return tuple(int((self.node / name).read_text() or 0) / 1e6 for name in ("min_freq", "max_freq"))

    @property
    def memory_cap(self):
        return int(self.memory_file.read_text() or 0) / 1e6

    @property
    def mode(self):
        conf, status = ((self.root / "var/lib/nvpmodel" / name).read_text() for name in ("conf_file_path", "status"))
        return self._confs[conf or "/etc/nvpmodel.conf"][int(status[6:])][0]

    @property
    def state(self):
        return self.mode, self.limits

    def zone(self, index):
        return self.root / f"sys/class/thermal/thermal_zone{index}"

    def add_zone(self, name, celsius, trips):
        """`trips` are pairs of a type and degrees. Returns the zone's folder."""
        files = {"type": f"{name}\n", **({} if celsius is None else {"temp": f"{round(1e3 * celsius)}\n"})}
        for number, (kind, trip_c) in enumerate(trips):
            files |= {f"trip_point_{number}_type": f"{kind}\n", f"trip_point_{number}_temp": f"{round(1e3 * trip_c)}\n"}
        count = len(list(self.root.glob("sys/class/thermal/thermal_zone*")))
        return self._add("thermal", f"thermal_zone{count}", "virtual", files)

    def boot(self, mode):
        write(self.root, {"proc/sys/kernel/random/boot_id": str(uuid.uuid4())})
        self.set_mode(mode)

    def set_mode(self, mode, conf="/etc/nvpmodel.conf"):
        self.set_limits(*self._mode_limits(self._confs[conf][mode][1]))
        self.set_memory_cap(self._memory_cap(self._confs[conf][mode][0]))
        write(self.root, {"var/lib/nvpmodel/conf_file_path": conf})
        _replace(self.root / "var/lib/nvpmodel/status", f"pmode:{mode:04d}")

    def set_limits(self, low, high):
        write(self.node, {"min_freq": f"{round(low * 1e6)}\n", "max_freq": f"{round(high * 1e6)}\n"})

    def set_memory_cap(self, mhz):
        _replace(self.memory_file, round(mhz * 1e6))

    def throttle(self, mhz):
        """As the kernel does at the trip. None ends it."""
        _replace(self._cooling / "cur_state", self.kind.steps[::-1].index(mhz) if mhz else 0)

    def set_temperature(self, celsius):
        for index, cooler_by in ((0, 0), (1, 0.5), (3, 0)):
            _replace(self.zone(index) / "temp", round(1e3 * (celsius - cooler_by)))

    def set_watts(self, rail, watts):
        """None breaks the sensor."""
        path, scale = self._rails[rail]
        _replace(path, "" if watts is None else round(watts * scale))

    def write_conf(self, path, modes):
        """An nvpmodel file, and beside it the limits of each mode for the script."""
        self._confs[path] = modes
        conf = "# < POWER_MODEL ID=9 NAME=SAMPLE >\n<PARAM TYPE=CLOCK NAME=EMC >\n"
        conf += "MAX_FREQ /sys/kernel/nvpmodel_emc_cap/emc_iso_cap\n"  # which only older kernels have
        conf += f"MAX_FREQ_KNEXT {MEMORY_FILES[self.kind.memory_files[0]]}\n"
        for number, (name, mhz, mask) in enumerate(modes):
            conf += f"< POWER_MODEL ID={number} NAME={name} >\nGATING {self.kind.mask} {mask}\n"
            conf += f"GPU MIN_FREQ {round(self.kind.floor_mhz * 1e6)}\n"
            conf += f"GPU MAX_FREQ {round(mhz * 1e6) if mhz else -1}  # Hz\n"
            conf += f"EMC MAX_FREQ {2133000000 if name in self.kind.slow_memory else -1}\n\n"
            low, high = (round(1e6 * limit) for limit in self._mode_limits(mhz))
            write(
                self.root,
                {f"{path}.limits-{number}": f"low={low} high={high} memory={1e6 * self._memory_cap(name):.0f}\n"},
            )
        write(self.root, {path: conf + "< PM_CONFIG DEFAULT=1 >\n"})

    def kernel(self):
        """While it lasts, this process reads the clock's files as devfreq gives them, and not as they were written.

        The maximum is the lower of the written one and the thermal one, and the minimum yields to it.
        """
        real_open, steps, written = os.open, self.kind.steps, list(self.limits)
        answering = {str(self.node / name): name for name in ("min_freq", "max_freq", "cur_freq")}

        def open_file(path, flags, *rest, **named):
            if flags & os.O_ACCMODE != os.O_RDONLY or not (name := answering.get(str(path))):
                return real_open(path, flags, *rest, **named)
            # A write empties a plain file first, and devfreq would still give the value before it.
            written[:] = low, high = [now or before for now, before in zip(self.limits, written, strict=True)]
            high = min(high, steps[-1 - int((self._cooling / "cur_state").read_text())])
            running = max((step for step in steps if step <= high), default=steps[0])
            mhz = {"min_freq": min(max(low, steps[0]), high), "max_freq": high, "cur_freq": running}[name]
            reader, writer = os.pipe()
            os.write(writer, b"%d\n" % round(mhz * 1e6))
            os.close(writer)
            return reader

        return patch("os.open", open_file)

    @contextmanager
    def drawing(self, busy=lambda: True):
        """While it lasts, an AGX Orin's sensors follow the board model, with its lag and some noise."""
        model, noise, stop = BoardModel.of(find_board("agx-orin-64")), random.Random(0), threading.Event()

        def follow():
            sensed = 0
            while not stop.wait(0.02):
                true = model.decode_watts(self.limits[1] or 306) * busy()
                sensed += (true - sensed) * (1 - math.exp(-0.02 / SENSOR_LAG_S))
                self.set_watts("VDD_GPU_SOC", AGX_RAILS["VDD_GPU_SOC"] + sensed + noise.gauss(0, 0.03))
                self.set_temperature(noise.gauss(45, 0.1))

        thread = threading.Thread(target=follow)
        thread.start()
        try:
            yield self
        finally:
            stop.set()
            thread.join()

    def _mode_limits(self, cap_mhz):
        return max(self.kind.floor_mhz, self.kind.steps[0]), cap_mhz or self.kind.steps[-1]

    def _memory_cap(self, mode):
        return 2133 if mode in self.kind.slow_memory else self.kind.memory_steps[-1]

    def _write_memory(self, name):
        steps = [round(mhz * 1e6) for mhz in self.kind.memory_steps]
        if name == "bwmgr":
            files = {"available_frequencies": " ".join(map(str, steps)) + " \n", "max_freq": f"{steps[-1]}\n"}
            return self._add("devfreq", name, "platform/bwmgr", files) / "max_freq"
        return write(self.root / "sys/kernel" / name, {"emc": f"{steps[-1]}\n"}) / "emc"

    def _add(self, kind, name, parent, files):
        """A device, and its link in /sys/class, which is returned."""
        write(self.root / "sys/devices" / parent / kind / name, files)
        link(self.root / "sys/class" / kind / name, f"../../devices/{parent}/{kind}/{name}")
        return self.root / "sys/class" / kind / name

    def _write_thermal(self):
        """Three of the SoC's zones, its hottest junction, and an Intel Wi-Fi card with its unset trips."""
        states = {"cur_state": "0\n", "max_state": f"{len(self.kind.steps) - 1}\n"}
        self._add("thermal", "cooling_device0", "virtual", {**states, "type": "pwm-fan\n", "cur_state": "2\n"})
        gpu = {**states, "type": f"devfreq-{self.kind.node}\n"}
        self._cooling = self._add("thermal", "cooling_device1", "virtual", gpu)
        throttle_c, critical_c = self.kind.trips_c
        for name in ("cpu-thermal", "gpu-thermal", "cv0-thermal"):
            zone = self.add_zone(name, None, [("passive", throttle_c), ("critical", critical_c), ("passive", 70)])
            link(write(zone, {"cdev0_trip_point": "0\n"}) / "cdev0", "../cooling_device1")
        (self.zone(2) / "temp").mkdir()  # so that reading it fails, as a powered-down zone's does
        self.add_zone("tj-thermal", None, [("active", 35), ("active", 74), ("critical", critical_c)])
        self.add_zone("iwlwifi_1", 52, [("passive", -32768)] * 2)
        self.set_temperature(45)

    def _write_chip(self, chip, rails):
        driver, address = chip.split("/")
        folder = self.root / "sys/bus/i2c/drivers" / chip / "hwmon/hwmon3"
        folder.mkdir(parents=True)
        write(folder.parent.parent, {"name": f"{driver}\n"})
        (self.root / "sys/bus/i2c/devices").mkdir(exist_ok=True)
        (self.root / "sys/bus/i2c/devices" / address).symlink_to(f"../drivers/{chip}")
        for channel, (name, watts) in enumerate(rails.items(), 1):
            if driver == "ina238":
                self._rails[name] = folder / "power1_input", 1e6
            else:
                write(folder, {f"in{channel}_label": f"{name}\n", f"in{channel}_input": "5000\n"})
                self._rails[name] = folder / f"curr{channel}_input", 200
            self.set_watts(name, watts)


def _replace(path, value):
    """sysfs never shows half a value."""
    staged = path.with_name(f".{path.name}")
    staged.write_text(f"{value}\n")
    staged.replace(path)


def eventually(condition, patience_s=60):
    """What `condition` returns, once that is true."""
    deadline = time.monotonic() + patience_s
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return found
