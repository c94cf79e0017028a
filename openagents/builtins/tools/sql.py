"""Read-only SQL over one SQLite file."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from openagents import Host, ToolError, tool
from openagents.builtins.tools.confined import confined
from openagents.builtins.tools.fence import Fence


@tool(name="sql_query", read_only=True)
class SqlQuery:
    """Run one read-only SQLite statement. To learn the tables, run: SELECT sql FROM sqlite_master

    Args:
        path: The database file.
        max_rows: The most rows that a call returns.
    """

    idempotent = True
    timeout_ms = 5000

    def __init__(self, host: Host, path: Path, max_rows: Annotated[int, Field(gt=0)] = 200) -> None:
        self.host, self.path, self.max_rows = host, path, max_rows

    async def invoke(
        self, query: Annotated[str, Field(max_length=100_000)], parameters: list[str | int | float | None] | None = None
    ) -> Any:
        """Run the statement.

        Args:
            query: A SELECT statement.
            parameters: Values for its ? placeholders.
        """
        if not Fence(Path(self.path.anchor), self.host).allows(str(self.path)):
            raise ToolError(f'Access to "{self.path.name}" is denied: it is private. The config must name another.')
        if not self.path.is_file():
            raise ToolError(f'The database "{self.path.name}" does not exist. The config\'s "path" must be corrected.')
        uri = self.path.as_uri()
        return await confined("sql", uri=uri, query=query, parameters=parameters or [], max_rows=self.max_rows)
