"""What a worker does around every task, ours or not, once gpuarrays is installed on it."""

import pickle
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpuarrays.errors import DeviceError
from gpuarrays.runtime.memory import does_not_fit, is_out_of_memory, whole_task
from gpuarrays.workers.context_loss import check_context
from gpuarrays.workers.serialize import device_arrays


def supervise(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """distributed's `run` gives a dict, with the task's result or with its error."""
    with whole_task():
        outcome = run(*args, **kwargs)
    if not isinstance(outcome, dict):
        return outcome
    if (error := outcome.get("actual_exception")) is not None:
        check_context()
        traceback.clear_frames(error.__traceback__)  # Or its arrays would wait to be collected.
        sent = outcome["exception"]
        if is_out_of_memory(error):
            sent.data = pickle.dumps(does_not_fit(str(error)))
        elif b"cupy" in sent.data:
            sent.data = pickle.dumps(_CupyError(sent.data, outcome["exception_text"]))
    elif any(True for _ in device_arrays(outcome.get("result"))):
        # A fault that showed only when the result was sent would be blamed on no task, and repeat.
        check_context()
    return outcome


@dataclass(frozen=True)
class _CupyError:
    """Unpickles as the original error, or as its text on a client that has no CuPy."""

    pickled: bytes
    text: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_error, (self.pickled, self.text)


def _load_error(pickled: bytes, text: str) -> Any:
    try:
        return pickle.loads(pickled)
    except ImportError:
        return DeviceError(text)
