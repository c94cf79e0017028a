import io
import sys

import pytest

from openagents.cli import main
from tests.cli.helpers import Outcome, write_project


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, from a folder that is not the config's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])

    def run(*args, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            status = main([*map(str, args)])
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def config(tmp_path):
    return write_project(tmp_path / "my 项目")
