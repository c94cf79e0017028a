"""`check_tool` with a `world`: a sound shop, and a gallery of shops that each have one fault."""

from itertools import count

import pytest

from openagents import ConfigError, ToolError, tool
from openagents.testing import check_tool


class Shop:
    name = "book"

    def __init__(self):
        self.orders = {}

    def invoke(self, item: int, context) -> str:
        self.orders[context.idempotency_key] = item
        return f"booked {item}"

    def reconcile(self, item, context):
        if context.idempotency_key not in self.orders:
            raise ToolError("No such order.")
        return f"booked {item}"

    @tool(idempotent=True)
    def undo(self, context):
        self.orders.pop(context.original_key, None)


class WithoutUndo(Shop):
    undo = None


class ReconcilesItsUndo(Shop):
    def was_cancelled(self, context):
        if context.original_key in self.orders:
            raise ToolError("It is still booked.")

    @tool(reconcile=was_cancelled, idempotent=False)
    def undo(self, context):
        del self.orders[context.original_key]


class Saves(Shop):
    async def invoke(self, item: int, context) -> str:
        await context.save(self.orders.get("only"))
        self.orders["only"] = item
        return "set"

    def reconcile(self, item):
        if self.orders.get("only") != item:
            raise ToolError("It has another value.")
        return "set"

    def undo(self, saved):
        self.orders = {} if saved is None else {"only": saved}


class NotRefundable(Shop):
    async def invoke(self, item: int, context) -> str:
        await context.save(None, no_undo="This fare is not refundable.")
        return super().invoke(item, context)

    def undo(self):
        raise AssertionError


class UndoesNothing(Shop):
    def undo(self): ...


class UndoRaises(Shop):
    def undo(self, result):
        del self.orders[result]


class UndoesAllAlike(Shop):
    def undo(self, item):
        self.orders = {key: each for key, each in self.orders.items() if each != item}


class SaysNone(Shop):
    def reconcile(self, item, context):
        return f"booked {item}" if context.idempotency_key in self.orders else None


class SaysFalse(Shop):
    def reconcile(self, context):
        return context.idempotency_key in self.orders


class RaisesKeyError(Shop):
    def reconcile(self, context):
        return f"booked {self.orders[context.idempotency_key]}"


class LooksByArguments(WithoutUndo):
    def reconcile(self, item):
        if item not in self.orders.values():
            raise ToolError("No such order.")
        return f"booked {item}"


class AlwaysSaysNo(Shop):
    def reconcile(self):
        raise ToolError("No such order.")


class GivesAnotherResult(Shop):
    def reconcile(self, item, context):
        return bool(super().reconcile(item, context))


class BooksToFindOut(Shop):
    def reconcile(self, item, context):
        return self.invoke(item, context)


class TrustsWhatWasSaved(Saves):
    async def invoke(self, item: int, context) -> str:
        await context.save("begun")
        return Shop.invoke(self, item, context)

    def reconcile(self, item, saved):
        if saved is None:
            raise ToolError("It never began.")
        return f"booked {item}"

    undo = Shop.undo


class RepeatUndoesAnother(Shop):
    def undo(self):  # idempotent, as what it overrides is
        if self.orders:
            self.orders.popitem()


class RepeatRaises(Shop):
    def undo(self, context):
        if self.orders.pop(context.original_key, None) is None:
            raise ToolError("It was cancelled already.")


class UndoAlwaysSeemsDone(Shop):
    @tool(reconcile=lambda: None)
    def undo(self, context):
        super().undo(context)


class UndoNeverSeemsDone(Shop):
    @tool(reconcile=Shop.reconcile)
    def undo(self, context):
        super().undo(context)


def check(shop, **options):
    check_tool(shop, **{"arguments": {"item": 1}, "world": lambda: shop.orders, "max_examples": 1, **options})


@pytest.mark.filterwarnings("error:check_tool")
@pytest.mark.parametrize("kind", [Shop, WithoutUndo, ReconcilesItsUndo, Saves, NotRefundable])
def test_a_sound_tool_passes(kind):
    async def world():
        return shop.orders

    check(shop := kind(), world=world)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (UndoesNothing, "the world is as before.*wanted: {}"),
        (UndoRaises, "the world is as before.*The undo raised KeyError"),
        (UndoesAllAlike, "leaves the older"),
        (SaysNone, "says no before the call.*returned None.*raise ToolError"),
        (SaysFalse, "says no before the call.*returned False.*raise ToolError"),
        (RaisesKeyError, "says no before the call.*could not tell: KeyError"),
        (LooksByArguments, "says no before the call.*equal arguments and another key"),
        (AlwaysSaysNo, "gives the call's result.*raised ToolError"),
        (GivesAnotherResult, "gives the call's result.*returned True.*'booked 1'"),
        (BooksToFindOut, "a reconcile changes nothing"),
        (TrustsWhatWasSaved, "says no before the call.*saved and not yet acted"),
        (RepeatUndoesAnother, "idempotent undo.*changed the world again"),
        (RepeatRaises, "idempotent undo.*cancelled already"),
        (UndoAlwaysSeemsDone, "an undo's reconcile.*Before the undo"),
        (UndoNeverSeemsDone, "an undo's reconcile.*After the undo"),
    ],
)
def test_a_faulty_tool_is_caught(kind, words):
    with pytest.raises(AssertionError, match=f"(?s){words}") as caught:
        check(kind())
    assert len(str(caught.value)) < 1000


def test_what_was_not_checked_is_said():
    with pytest.warns(UserWarning, match='undo and reconcile of "book". Give it world='):
        check(UndoesNothing(), world=None)
    with pytest.warns(UserWarning, match="No call changed what world reads"):
        check(UndoesNothing(), world=dict)


def test_a_world_that_cannot_serve_is_refused():
    with pytest.raises(ConfigError, match="must be a function"):
        check(Shop(), world={})
    with pytest.raises(ConfigError, match="has neither"):
        check_tool("calc", world=dict)
    with pytest.raises(AssertionError, match="Two readings in a row differ"):
        check(Shop(), world=count().__next__)
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        check(Shop(), world=lambda: 1 / 0)
