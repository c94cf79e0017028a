"""An ordinary MCP server, written with the official SDK. It keeps its notes in memory."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("notes", log_level="WARNING")
notes: list[str] = []


@server.tool()
def add_note(text: str) -> str:
    """Save a note."""
    notes.append(text)
    return f"Saved note {len(notes)}."


@server.tool()
def list_notes() -> list[str]:
    """List the saved notes, oldest first."""
    return notes


@server.tool()
def clear_notes() -> str:
    """Delete every note."""
    count = len(notes)
    notes.clear()
    return f"Cleared {count} note(s)."


if __name__ == "__main__":
    server.run()
