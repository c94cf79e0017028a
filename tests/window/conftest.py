from tests.providers.conftest import plain_environment, serve  # noqa: F401
