from openagents import Message
from openagents.toolkit import estimate_tokens


def pinned_and_latest(messages: list[Message], room: int) -> list[Message]:
    """Keep the user's messages that start with "Remember", and as many of the latest as there is room for."""
    pinned = [message for message in messages if message.role == "user" and message.text.startswith("Remember")]
    start = len(messages) - 1
    while start > 0 and estimate_tokens([*pinned, *messages[start - 1 :]]) <= room:
        start -= 1
    return [message for message in messages[:start] if message in pinned] + messages[start:]
