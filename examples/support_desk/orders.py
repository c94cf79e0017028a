"""The desk's tools, over a SQLite table of orders."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveInt

from openagents import ToolError, tool

SHOP = """
CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, item, status, paid_cents, refunded_cents);
INSERT OR IGNORE INTO orders VALUES (7, 'Teapot', 'delivered', 4200, 0), (8, 'Kettle', 'shipped', 6500, 0);
"""


class Order(BaseModel):
    id: int
    item: str
    status: Literal["shipped", "delivered"]
    paid_cents: int
    refunded_cents: int


class OrdersTool:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.path)) as database, database:
            database.row_factory = sqlite3.Row
            database.executescript(SHOP)
            yield database


def find(database: sqlite3.Connection, order_id: int) -> Order:
    row = database.execute("SELECT * FROM orders WHERE id = ?", [order_id]).fetchone()
    if row is None:
        raise ToolError(f"There is no order {order_id}. Ask the customer to check the number.")
    return Order(**row)


@tool(name="order_status", idempotent=True)
class OrderStatus(OrdersTool):
    """Look up an order."""

    def invoke(self, order_id: int) -> Order:
        with self.transaction() as database:
            return find(database, order_id)


@tool(name="refund", approval=True)
class Refund(OrdersTool):
    """Pay back some or all of an order's price."""

    def invoke(self, order_id: int, cents: PositiveInt) -> str:
        with self.transaction() as database:
            database.execute("UPDATE orders SET refunded_cents = refunded_cents + ? WHERE id = ?", [cents, order_id])
            order = find(database, order_id)
            if order.refunded_cents > order.paid_cents:  # raising rolls the update back
                raise ToolError(f"That is more than is left to refund on order {order_id}.")
        return f"Refunded {cents} cents on order {order_id}."
