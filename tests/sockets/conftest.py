import contextlib
import ssl

import pytest
import trustme

from tests.sockets.models import Provider
from tests.support.servers import serve


@pytest.fixture(scope="package")
def certificates(tmp_path_factory):
    """Google's SDK speaks only TLS."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    return folder


@pytest.fixture
def served(certificates, monkeypatch):
    """Gives the URL of an app under uvicorn."""
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "ca.pem"))
    # aiohttp loads its roots when it is imported.
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", ssl.create_default_context())
    options = {"ws": "websockets-sansio", "lifespan": "off", "ssl_certfile": certificates / "server.pem"}
    with contextlib.ExitStack() as servers:
        yield lambda app, **more: servers.enter_context(serve(app, **options | more)).replace("http", "https")


@pytest.fixture
def provider(served):
    provider = Provider()
    provider.url = served(provider)
    return provider
