"""The pytest plugin. It is installed as a top-level module, so that loading it does not import the package."""

from collections.abc import Iterator

import pytest


@pytest.fixture
def isolated_registry() -> Iterator[None]:
    """Forget, after the test, whatever it registered with the openagents decorators."""
    from openagents import registry

    with registry.isolated():
        yield
