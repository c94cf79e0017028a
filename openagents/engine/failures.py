"""An exception as a record and back."""

from openagents.errors import describe, sole
from openagents.journal.records import Failure, Stop, through_json


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def as_failure(error: Exception) -> Failure:
    fields = {key: through_json(x) for key, x in vars(error).items() if isinstance(x, str | int | float | None)}
    types = [*map(_class_name, type(error).__mro__)]
    return Failure(types=types, args=through_json(error.args), fields=fields, message=describe(error))


def as_stop(error: BaseException, input_fault: str = "", is_shutdown: bool = False) -> Stop:
    error = sole(error)
    if not isinstance(error, Exception):
        return Stop(error="cancelled", error_type=type(error).__name__, cancelled=True, shutdown=is_shutdown)
    return Stop(error=str(error), error_type=type(error).__name__, input_fault=input_fault, failure=as_failure(error))


def as_error(failure: Failure) -> Exception:
    """The failure again, as the nearest class that is loaded. A journal never causes an import."""
    loaded: dict[str, type[Exception]] = {}
    unseen = [Exception]
    while unseen:
        kind = unseen.pop()
        loaded[_class_name(kind)] = kind
        unseen += reversed(type.__subclasses__(kind))
    for name in failure.types:
        try:
            error = loaded[name].__new__(loaded[name], *failure.args)
        except (KeyError, TypeError, ValueError):
            continue
        error.args = tuple(failure.args)
        vars(error).update(failure.fields)
        return error
    return Exception(failure.message)
