from contextlib import contextmanager
from functools import wraps
from unittest.mock import patch

from openagents import registry


@contextmanager
def kept_memory(name):
    """Yields a list of the builtin memory's instances that are built meanwhile, so that a test may call them."""
    memory, built = registry.get("memory", name).target, []
    build = memory.__init__

    @wraps(build)
    def keep(self, *args, **options):
        build(self, *args, **options)
        built.append(self)

    with patch.object(memory, "__init__", keep):
        yield built
