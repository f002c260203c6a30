"""What the simulated Jetsons are made of: values that real boards have shown, and a script for nvpmodel."""

from typing import NamedTuple


class Kind(NamedTuple):
    module: str
    device: str  # the GPU, under /sys/devices/platform
    node: str  # and its name in /sys/class/devfreq
    steps: list
    modes: list  # the name, the GPU's cap in MHz and the mask, by id
    rails: dict  # by chip: each channel's label and its watts at rest
    floor_mhz: float = 0  # of every mode
    trips_c: tuple = (99, 104.5)  # at which the kernel throttles, and shuts down
    mask: str = "TPC_PG_MASK"
    memory_steps: tuple = (204, 665.6, 2133, 3199)
    slow_memory: tuple = ()  # the modes that cap the memory at 2133 MHz
    memory_files: tuple = ("nvpmodel_clk_cap",)  # as on JetPack 6. nvpmodel's file names the first


MEMORY_FILES = {"nvpmodel_clk_cap": "/sys/kernel/nvpmodel_clk_cap/emc", "bwmgr": "/sys/class/devfreq/bwmgr/max_freq"}
_ORIN_GPU = "bus@0/17000000.gpu", "17000000.gpu"
_ORIN_STEPS = list(range(306, 1021, 102))
AGX_RAILS = {"VDD_GPU_SOC": 5.5, "VDD_CPU_CV": 1.2, "VIN_SYS_5V0": 4.5}
KINDS = {
    "agx": Kind(
        "p3701-0005",
        *_ORIN_GPU,
        [*_ORIN_STEPS, 1122, 1224, 1300.5],
        [("MAXN", None, 0), ("MODE_15W", 408, 248), ("MODE_30W", 612, 240), ("MODE_50W", 816, 0)],
        {"ina3221/1-0040": AGX_RAILS, "ina3221/1-0041": {"NC": 9, "VDDQ_VDD2_1V8AO": 0.4}},
        slow_memory=("MODE_15W",),
    ),
    "nano": Kind(
        "p3767-0005-super",
        *_ORIN_GPU,
        _ORIN_STEPS,
        [("15W", 612, 240), ("25W", 918, 240), ("MAXN_SUPER", None, 240), ("7W", 408, 252)],
        {"ina3221/1-0040": {"VDD_IN": 4.55, "VDD_CPU_GPU_CV": 0.6, "VDD_SOC": 1.4}},
        slow_memory=("15W", "7W"),
    ),
    "thor": Kind(
        "p3834-0008",
        "bus@0/d0b0000000.pcie/pci0000:00/0000:00:00.0/0000:01:00.0",
        "gpu-gpc-0",
        list(range(54, 1576, 9)),
        [("MAXN", None, 64), ("120W", 1386, 64)],
        {"ina3221/2-0040": {"VDD_GPU": 3, "VDD_CPU_SOC_MSS": 6, "VIN_SYS_5V0": 5}, "ina238/2-0044": {"VIN": 21}},
        floor_mhz=314,
        trips_c=(109, 114.5),
        mask="GPU_PG_MASK",
        memory_steps=(665.6, 4266),  # the two ends
        memory_files=("nvpmodel_clk_cap", "bwmgr"),
    ),
}
KINDS["nano-7.2"] = KINDS["nano"]._replace(memory_files=("bwmgr", "nvpmodel_clk_cap"))

# Like the real nvpmodel, it writes the clocks before it records the mode. A file in the root makes it misbehave.
NVPMODEL = """#!/bin/sh
cd "${{0%/*}}/../.."
echo "$@" >> calls
[ -e hang ] && exec sleep 60
conf=${{4:-/etc/nvpmodel.conf}}
. ".$conf.limits-$2"
if [ -e reboot ]; then
  echo "NVPM WARN: DO YOU WANT TO REBOOT NOW? enter YES/yes to confirm:"
  read answer && touch rebooted
  echo "NVPM ERROR: bad input!"; exit 234
fi
echo $low > {node}/min_freq; echo $high > {node}/max_freq; echo $memory > {memory}
[ -e fail ] && echo "NVPM ERROR: Error writing 0 to tpc_pg_mask: 16" && exit 255
sleep 0.01
printf %s "$conf" > var/lib/nvpmodel/conf_file_path
printf 'pmode:%04d' $2 > status.new && mv status.new var/lib/nvpmodel/status
"""
