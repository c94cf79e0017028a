"""Passes on what the engine keeps back by default."""

from openagents import hook


@hook(name="show_errors")
class ShowErrors:
    """Give the model, and so its vendor and your clients, the text of any exception that a tool raises."""

    runs_first = True  # so that every hook that masks errors sees the text

    async def on_tool_error(self, error: str, exception: BaseException) -> str:
        name = type(exception).__name__
        text = str(exception)
        if text != name and text in error:
            return error
        return error.replace(name, f"{name}: {text}", 1)
