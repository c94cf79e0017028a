from tests.runs.conftest import empty_postgres, reused_dsn, store  # noqa: F401
