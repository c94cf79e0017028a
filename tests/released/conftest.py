import shutil
from pathlib import Path

import pytest

from tests.fleet.servers import sql
from tests.released.shop import Shop

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.real)])
def shop(request, tmp_path):
    """The shop, on a copy of what the release stored."""
    if request.param == "sqlite":
        return Shop({"type": "sqlite", "config": {"path": shutil.copy(FIXTURES / "shop-v2.db", tmp_path)}})
    dsn = request.getfixturevalue("postgres").new_database()
    sql(dsn, (FIXTURES / "shop-v2.sql").read_text())
    sql(dsn, "UPDATE openagents_sessions SET lease = '0'")  # on a server that has just started, it would be live
    return Shop({"type": "postgres", "config": {"dsn": dsn}})
