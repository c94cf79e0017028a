import pytest


@pytest.fixture
def log(tmp_path):
    """Where the test server writes the name of each request or tool that reaches it."""
    return tmp_path / "requests.log"
