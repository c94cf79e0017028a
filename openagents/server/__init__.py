"""Offers a runtime's agents over HTTP and MCP. Importing this package needs no extra."""
