"""Reading and checking a config."""

from openagents.config.loader import load_config
from openagents.config.models import RuntimeConfig

__all__ = ["RuntimeConfig", "load_config"]
