"""Test your own agents and plugins."""

from openagents.testing.script import call, scripted

__all__ = ["call", "scripted"]
