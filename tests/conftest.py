import gc
import os
import tempfile

import pytest
from hypothesis import settings

if "PYTEST_XDIST_WORKER" in os.environ:
    # Tiny models spend their time compiling. The tests on real models run with XLA's defaults.
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
        "--xla_cpu_use_fusion_emitters=false",
    )

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """The workers, and the commands that they start, share what JAX compiles in this run."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="triptych-jax-")
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


@pytest.fixture(scope="module", autouse=True)
def imports_set_aside():
    """Each full collection would otherwise walk the million objects of the frameworks."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["torch", "flax", "numpy"])
def backend(request):
    """Each implementation in turn."""
    from triptych.models.running.backends import get_backend

    backend = get_backend(request.param)
    with backend.running():
        yield backend


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """A tiny random checkpoint of each family, with its tokenizer, as transformers saves them."""
    from tests.tiny_checkpoints import FAMILIES, save_tiny

    root = tmp_path_factory.mktemp("checkpoints")
    return {family: save_tiny(family, root / family) for family in FAMILIES}
