"""An exception as a record and back."""

from ast import literal_eval
from contextlib import suppress

from openagents.errors import OpenAgentsError, describe, public_text, sole
from openagents.journal.reader import class_name
from openagents.journal.records import Failure, Stop, through_json

NO_LITERAL = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def as_failure(error: Exception) -> Failure:
    fields = {key: through_json(x) for key, x in vars(error).items() if isinstance(x, str | int | float | None)}
    types = [*map(class_name, type(error).__mro__)]
    failure = Failure(types=types, args=through_json(error.args), fields=fields, message=describe(error))
    for key, value in vars(error).items():
        if isinstance(value, list | tuple | dict | set | bytes) and not key.startswith("__"):
            with suppress(*NO_LITERAL):
                literal_eval(text := repr(value))
                failure.literals = {**(failure.literals or {}), key: text}
    return failure


def as_stop(error: BaseException, input_fault: str = "", is_shutdown: bool = False) -> Stop:
    error = sole(error)
    if not isinstance(error, Exception):
        return Stop(error="cancelled", error_type=type(error).__name__, cancelled=True, shutdown=is_shutdown)
    text, failure = public_text(error), as_failure(error)
    if not isinstance(error, OpenAgentsError):
        failure = Failure(types=failure.types, args=[], fields={}, message=text)
    elif error.summary:
        failure.args, failure.message = [text], f"{type(error).__name__}: {text}"
    return Stop(error=text, error_type=type(error).__name__, input_fault=input_fault, failure=failure)


def as_error(failure: Failure) -> Exception:
    """The failure again, as the nearest class that is loaded. A journal never causes an import."""
    loaded: dict[str, type[Exception]] = {}
    unseen = [Exception]
    while unseen:
        kind = unseen.pop()
        loaded[class_name(kind)] = kind
        unseen += reversed(type.__subclasses__(kind))
    for name in failure.types:
        try:
            error = loaded[name].__new__(loaded[name], *failure.args)
        except (KeyError, TypeError, ValueError):
            continue
        error.args = tuple(failure.args)
        vars(error).update(failure.fields)
        for key, text in (failure.literals or {}).items():
            with suppress(*NO_LITERAL):
                vars(error)[key] = literal_eval(text)
        return error
    return Exception(failure.message)
