"""Whether the threads that a request needs still move. `/health` and the watchdog both go by this."""

from dsa_edge.serve.model_manager import ModelManager
from dsa_edge.serve.scheduling.input_processor import InputProcessor

ENGINE_STALL_S = 30.0  # without a token, a chunk of prefill or a moment of rest
INTAKE_STALL_S = 10.0  # past a request's deadline, or without a worker process


def stalled_threads(manager: ModelManager, intake: InputProcessor) -> list[str]:
    """The event loop is not among them, since whoever asks is running on it."""
    stalls = {"engine": manager.stalled_s > ENGINE_STALL_S, "intake": intake.stalled_s > INTAKE_STALL_S}
    return [name for name, stalled in stalls.items() if stalled and manager.ready]
