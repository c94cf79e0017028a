"""Reading and checking a config."""

from openagents.config.loader import load_config
from openagents.config.models import LLMConfig, Reference, RuntimeConfig

__all__ = ["RuntimeConfig", "LLMConfig", "Reference", "load_config"]
