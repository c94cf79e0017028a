"""A memory, a pattern and a tool as plain classes. agent.json names each by `impl`, so none needs a decorator."""

from openagents import Context, Final, ToolCall, ToolError


class RecentCities:
    """Show the conversation so far, and the cities that were looked up last.

    Args:
        keep: How many cities to remember.
    """

    def __init__(self, keep: int = 5) -> None:
        self.keep = keep

    def inject(self, context: Context) -> None:
        context.memory_view["history"] = context.history[-10:]
        context.memory_view["recent_cities"] = context.state.get("cities", [])

    def writeback(self, context: Context) -> None:
        found = [
            call["result"]["city"]
            for call in context.tool_results
            if call["tool_id"] == "weather" and call["error"] is None
        ]
        # One instance serves every session, so what it learns goes in the session's state.
        context.state["cities"] = [*dict.fromkeys(found + context.state.get("cities", []))][: self.keep]


class ShortcutPattern:
    """Answer `/weather CITY` with no model call, by default for the last city. Anything else goes to the model."""

    async def react(self, context: Context) -> Final | ToolCall | list[ToolCall]:
        command, _, city = context.input_text.partition(" ")
        if command != "/weather":
            reply = await context.ask()
            return reply.tool_calls or Final(reply.text)
        if context.tool_results:
            call = context.tool_results[-1]
            return Final(call["error"] or "It is {celsius:g} °C in {city}.".format(**call["result"]))
        if city := city.strip() or next(iter(context.memory_view["recent_cities"]), ""):
            return ToolCall("weather", {"city": city})
        return Final("Which city?")


class WeatherTool:
    """Look up a city's temperature in a table of sample readings.

    Args:
        sample_celsius: The temperature of each city. A real tool would ask a weather service.
    """

    idempotent = True

    def __init__(self, sample_celsius: dict[str, float]) -> None:
        self.readings = sample_celsius

    def invoke(self, city: str) -> dict[str, object]:
        """Find the reading.

        Args:
            city: The city's name in English.
        """
        for name, celsius in self.readings.items():
            if name.casefold() == city.casefold():
                return {"city": name, "celsius": celsius}
        raise ToolError(f"There is no reading for {city}. Choose from: {', '.join(self.readings)}.")
