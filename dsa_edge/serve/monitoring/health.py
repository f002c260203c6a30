"""How the daemon is at this moment, for /health, /status and systemd."""

import socket
import time
from contextlib import suppress
from statistics import fmean

from dsa_edge.power.hardware.sensors import total_watts
from dsa_edge.runtime.engine.request_state import Request, Status
from dsa_edge.runtime.options import Json
from dsa_edge.serve.intake import Intake
from dsa_edge.serve.model_manager import ModelManager
from dsa_edge.serve.monitoring.metrics import LIVE_READINGS, Readings

ENGINE_STALL_S = 30.0  # without a token, a chunk of prefill or a moment of rest
INTAKE_STALL_S = 10.0  # past a request's deadline, or without a worker process
_RECENT_TOKENS = 16
_PHASES = {Status.ENCODING: "encode", Status.DECODING: "decode"}


def stalled_threads(manager: ModelManager, intake: Intake) -> list[str]:
    """Names the threads that are stuck. The event loop is never among them, since the caller runs on it."""
    stalls = {"engine": manager.stalled_s > ENGINE_STALL_S, "intake": intake.stalled_s > INTAKE_STALL_S}
    return [name for name, stalled in stalls.items() if stalled and manager.ready]


def notify_systemd(address: str, state: str) -> None:
    """Tells systemd how the service is. Outside it, the `address` of NOTIFY_SOCKET is empty, and nothing is sent."""
    if address.startswith("@"):
        address = "\0" + address[1:]
    if address:
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
            connection.sendto(state.encode(), socket.MSG_DONTWAIT, address)


def live_readings(manager: ModelManager) -> Readings:
    """Reads the queue and the sensors, which may block. What cannot be measured now is None."""
    request = manager.current
    steering = manager.model.steering if manager.model else None
    rates = request.usage.rates[-_RECENT_TOKENS:] if request else []
    readings = {
        **dict.fromkeys(LIVE_READINGS),
        "queue": manager.waiting,
        "busy": int(request is not None),
        "activation_rate": fmean(rates) if rates else None,
        "bits_per_weight": request.usage.stored_bits * fmean(rates) if request and rates else None,
        "tokens_per_s": request.usage.tokens_per_s if request else None,
    }
    if steering:
        jetson = steering.governor.jetson
        readings["gpu_mhz"] = jetson.clock.mhz()
        readings["watts"] = total_watts(jetson.sensors.watts(jetson.total_rails), jetson.total_rails)
        readings["temperature_c"] = max(jetson.sensors.temperatures().values(), default=None)
    return readings


def queue_of(manager: ModelManager) -> list[Json]:
    """Describes each request that has not ended, the most urgent first. It holds no text of theirs."""
    running = manager.running
    now = time.monotonic()

    def state(request: Request) -> str:
        if request in running:
            return _PHASES.get(request.status, "prefill")
        return "waiting" if request.status is Status.WAITING else "preempted"

    return [
        {
            "id": request.id,
            "state": state(request),
            "priority": request.priority,
            "prompt_tokens": len(request.prompt),
            "prefilled_tokens": min(request.position, len(request.prompt)),
            "completion_tokens": len(request.usage.tokens),
            "age_s": now - request.arrived,
        }
        for request in sorted(manager.requests, key=lambda request: request.priority)
        if not request.cancelled
    ]
