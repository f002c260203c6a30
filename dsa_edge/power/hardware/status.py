"""A board's present state as plain values, for `power status` and for a bug report."""

import math
from typing import Any

from dsa_edge.power.hardware.jetson import Jetson
from dsa_edge.power.hardware.journal import is_changed, may_write
from dsa_edge.power.hardware.sensors import total_watts


def board_status(jetson: Jetson) -> dict[str, Any]:
    current = jetson.nvpmodel.current()
    limits = jetson.clock.limits()
    memory = jetson.memory
    watts = jetson.sensors.watts()
    modes = [
        {
            "id": mode.id,
            "name": mode.name,
            "gpu_cap_mhz": mode.gpu_mhz if math.isfinite(mode.gpu_mhz) else None,
            "gpu_floor_mhz": jetson.mode_limits(mode).low,
            "memory_cap_mhz": mode.memory_mhz if math.isfinite(mode.memory_mhz) else None,
            "needs_reboot": mode.needs_reboot(current),
        }
        for mode in jetson.nvpmodel.modes
    ]
    return {
        "board": jetson.title,
        "mode": current.name if current else None,
        "modes": modes,
        "gpu_mhz": jetson.clock.mhz(),
        "min_mhz": limits.low,
        "max_mhz": limits.high,
        "steps_mhz": jetson.clock.steps,
        "throttled_mhz": jetson.clock.throttled_mhz(),
        "memory_cap_mhz": jetson.memory_cap_mhz(),
        "memory_file": memory.name if memory else None,
        "memory_steps_mhz": memory.steps if memory else (),
        "rail_watts": watts,
        "total_watts": total_watts(watts, jetson.total_rails),
        "total_of": jetson.total_rails,
        "temperatures_c": jetson.sensors.temperatures(),
        "may_govern": may_write(jetson),
        "may_cap_memory": bool(memory and memory.writable and may_write(jetson)),
        "changed": is_changed(jetson),
    }
