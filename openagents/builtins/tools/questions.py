"""Lets a model ask the user, and wait for the answer."""

from openagents import tool


@tool(external=True, idempotent=True, read_only=True, approver="user")
def ask_user(question: str, choices: list[str] | None = None) -> str:
    """Ask the user a question, when you cannot go on without the answer.

    Args:
        question: One short question.
        choices: The answers to choose from, if there are only a few.
    """
    raise NotImplementedError("ask_user is external: a decision gives its result")
