from openagents import registry, tool
from tests.tools.reference import COMMAND, PAGE, render


def test_the_builtin_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), f"docs/builtins.md is out of date. Run: {COMMAND}"


def test_it_has_every_builtin_and_nothing_else():
    builtins = [entry for entry in registry.list() if entry.is_builtin]

    @tool
    def a_users_tool():
        """Not a builtin."""

    page = render()
    assert "a_users_tool" not in page
    for entry in builtins:
        assert entry.description, entry.name
        assert f"### {entry.name}\n" in page or f"Also named `{entry.name}`" in page
