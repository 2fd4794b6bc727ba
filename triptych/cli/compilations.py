"""Keeping what JAX compiles for the next command, which for a small model is most of its time."""

import os
import sys

from platformdirs import user_cache_path


def keep_compilations() -> None:
    """JAX reads these as it is imported. The user's own settings win."""
    if "jax" in sys.modules:
        return
    defaults = {
        "JAX_COMPILATION_CACHE_DIR": user_cache_path("triptych", appauthor=False) / "jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, str(value))
