"""Example plugins. The entry points in pyproject.toml name the modules that register them."""
