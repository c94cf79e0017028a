from collections.abc import Callable

from openagents import Context, memory, tool


@memory(name="notes")
class Notes:
    """Show the model the notes that it has taken in this session."""

    def inject(self, context: Context) -> None:
        if notes := context.state.get("notes"):
            context.memory_view["notes"] = notes

    def tools(self) -> list[Callable[..., str]]:
        return [self.take_note, self.forget_notes]

    def take_note(self, text: str, context: Context) -> str:
        """Keep something for later turns."""
        context.state.setdefault("notes", []).append(text)
        return "Noted."

    @tool(approval=True)
    def forget_notes(self, context: Context) -> str:
        """Delete every note."""
        return f"Deleted {len(context.state.pop('notes', []))}."
