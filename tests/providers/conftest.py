import os

import pytest

from tests.providers.helpers import APIS, Server


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, request):
    """A developer's own keys and proxies stay out of these tests."""
    for name in [*os.environ]:
        is_proxy = name.upper().endswith("_PROXY") and not request.node.get_closest_marker("real")
        if is_proxy or name.endswith(("_API_KEY", "_BASE_URL", "OLLAMA_HOST", "OPENAI_MODEL")):
            monkeypatch.delenv(name)


@pytest.fixture(params=APIS)
def api(request):
    return request.param


@pytest.fixture
def serve():
    servers = []

    def start(*answers, **options):
        servers.append(Server(*answers, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
