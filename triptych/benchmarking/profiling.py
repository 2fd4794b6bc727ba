"""Where the time of one call goes, by function of this project."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from types import FrameType

_PACKAGES = ("impl_torch", "impl_flax", "impl_numpy", "triptych", "triptych_specs")


def profile(call: Callable[[], object], count: int = 5) -> dict[str, float]:
    """The largest shares of the time. A library's time goes to the function that called it.

    It means nothing where work is queued and not waited for, as in JAX or on a GPU.
    """
    seconds: dict[str, float] = defaultdict(float)
    stack = ["elsewhere"]
    since = time.perf_counter()

    def observe(frame: FrameType, event: str, _: object) -> None:
        nonlocal since
        if event not in ("call", "return"):
            return
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] in _PACKAGES:
            seconds[stack[-1]] += time.perf_counter() - since
            if event == "call":
                stack.append(f"{module.rpartition('.')[2]}.{frame.f_code.co_qualname}")
            else:
                stack.pop()
            since = time.perf_counter()

    sys.setprofile(observe)
    try:
        call()
    finally:
        sys.setprofile(None)
    seconds[stack[-1]] += time.perf_counter() - since
    largest = sorted(seconds, key=lambda name: -seconds[name])[:count]
    return {name: seconds[name] / sum(seconds.values()) for name in largest}
