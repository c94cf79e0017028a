"""The error for a missing extra gives a command that works however the package was installed."""

import shlex
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from openagents import Agent, ConfigError
from openagents.toolkit import require_extra

EXTRAS = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize("extra", ["serve", "postgres", "documents"])
def test_the_command_installs_the_extras_packages_and_no_other_release_of_this_one(extra):
    with pytest.raises(ConfigError, match=f'needs the "{extra}" extra, since absent.module is not') as caught:
        require_extra("absent.module", extra)
    pip, install, *packages = shlex.split(str(caught.value).rpartition("run: ")[2])
    assert (pip, install) == ("pip", "install")
    assert {*map(Requirement, packages)} == {*map(Requirement, EXTRAS[extra])}


def test_a_config_says_which_key_needs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    with pytest.raises(ConfigError, match=r'pattern: this needs the "code" extra.*pip install "pydantic-monty'):
        Agent(llm="mock", pattern="code_act")


def test_a_copy_that_was_never_installed_is_told_to_install_itself(monkeypatch):
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter(()))
    with pytest.raises(ConfigError, match=r'pip install "\.\[serve\]"$'):
        require_extra("absent", "serve")
