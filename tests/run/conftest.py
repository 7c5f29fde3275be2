import pytest

pytest.register_assert_rewrite("tests.run.network")

from tests.run.network import OfflineShell, Shell, private_network  # noqa: E402


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with private_network(tmp_path_factory.mktemp("network")) as made:
        yield made


@pytest.fixture(scope="module")
def empty_network(tmp_path_factory):
    with private_network(tmp_path_factory.mktemp("empty"), has_mock=False) as made:
        yield made


@pytest.fixture
def offline(empty_network, tmp_path):
    return OfflineShell(empty_network, tmp_path / "another/place")


@pytest.fixture
def shell(network, tmp_path):
    return Shell(network, tmp_path)
