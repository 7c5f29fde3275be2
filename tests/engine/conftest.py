import pytest

from tests.engine.harness import engine
from tests.engine.scripted import write_scripted
from tests.support.models import demo_model


@pytest.fixture(scope="package")
def smol():
    """A real language model, whose template knows no tools."""
    with engine(demo_model(), context_size=512, parallel=4) as served:
        yield served


@pytest.fixture(scope="package")
def scripted(tmp_path_factory):
    with engine(write_scripted(tmp_path_factory.mktemp("model") / "scripted.gguf"), parallel=2) as served:
        yield served


@pytest.fixture
def model_file(tmp_path):
    return write_scripted(tmp_path / "tiny.gguf")
