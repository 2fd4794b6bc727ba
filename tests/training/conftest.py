import jax
import pytest

from tests.training.support import LanguageProject, Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The folder of the recipe's twelve steps, taken by PyTorch in one go, dropout on."""
    project = Project(tmp_path_factory.mktemp("unbroken"))
    run = project.train()
    assert run.status == 0, run.err
    return project.path / "run"


@pytest.fixture
def language(tmp_path):
    return LanguageProject(tmp_path)


@pytest.fixture(scope="session")
def unbroken_language(tmp_path_factory):
    """As `unbroken`, for a language model, with clipping and two micro-batches."""
    project = LanguageProject(tmp_path_factory.mktemp("unbroken_language"))
    run = project.train()
    assert run.status == 0, run.err
    return project.path / "run"


@pytest.fixture(autouse=True)
def quick_compilation():
    """These models are so small that XLA would take longer to optimise them than to run them."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
