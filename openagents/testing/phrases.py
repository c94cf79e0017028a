"""Replies made for one pattern: from its tools, its regular expressions and the user's samples."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from openagents import ConfigError, ToolSpec
from openagents.testing.matches import interleaved, matches
from openagents.testing.values import FOREIGN, Schema, validator, variants

UNKNOWN_TOOL, BLANK = "no_such_tool", "\0"
MAX_TOOLS, MAX_MUTATIONS = 8, 60
NUMBER = re.compile(r"\d+(?:\.\d+)?")


class Phrases:
    """`openers` are likely to take the pattern further, and `twists` to trip it once it is there."""

    def __init__(self, tools: Sequence[ToolSpec], expressions: Sequence[re.Pattern[str]], samples: Sequence[Any]):
        if not isinstance(samples, list | tuple):
            raise ConfigError(f"samples is a list of replies, not {samples!r:.80}. Put a single one in a list.")
        self._arguments = {tool.name: variants(tool.parameters)[0] for tool in tools[:MAX_TOOLS]}
        self._samples = [_as_text(sample, index) for index, sample in enumerate(samples)]
        self._matches = [found for each in expressions if (found := matches(each, self._fillers))]
        self._typed: dict[str, tuple[list[str], list[str]]] = {}

    @cached_property
    def _fillers(self) -> list[str]:
        """What may stand in the open part of a format: a call, a tool's name, its arguments, a number or words."""
        calls = [
            f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
            for name, arguments in self._arguments.items()
        ]
        code = [f"result = {call}\nprint(result.strip())\n" for call in calls[:1]] + ["\n".join(calls * 2)]
        named = [json.dumps({"tool": name, "name": name, "args": x}) for name, x in self._arguments.items()]
        arguments = [json.dumps(each) for each in self._arguments.values()]
        plain = ["1", "2", "0", "10", "-1", "1.5", "text", "two words", UNKNOWN_TOOL, f"{UNKNOWN_TOOL}()", " ", "."]
        return [text for text in (*calls, *self._arguments, *arguments, *plain, *code, *named[:1], FOREIGN) if text]

    @cached_property
    def openers(self) -> list[str]:
        found = interleaved([texts[: max(len(self._arguments), 2)] for texts in self._matches])
        together = ["\n".join(texts[0] for texts in self._matches)] if len(self._matches) > 1 else []
        return [*dict.fromkeys([*self._samples, *found, *together])]

    @cached_property
    def twists(self) -> list[str]:
        mutated = [[*self._mutations(sample)][:MAX_MUTATIONS] for sample in self._samples]
        twice = ["\n".join(texts[:2]) for texts in self._matches]
        texts = dict.fromkeys([*twice, *interleaved([*mutated, *self._matches])])
        return [text for text in texts if text not in self.openers]

    def typed(self, schema: Schema) -> tuple[list[str], list[str]]:
        """Openers and twists that fit a schema."""
        if (key := json.dumps(schema)) not in self._typed:
            fits = validator(schema).is_valid
            blanks = [value for value in variants(schema, BLANK) if json.dumps(BLANK)[1:-1] in json.dumps(value)]
            named = [self._filled(blank, name) for blank in blanks[:2] for name in self._arguments]
            values = [value for value in [*map(_parsed, self._samples), *named] if value is not None and fits(value)]
            seeds = values[: len(self._samples) + 1]
            changed = [[_written(x) for x in self._changed(value) if fits(x)][:MAX_MUTATIONS] for value in seeds]
            self._typed[key] = [*dict.fromkeys(map(_written, values))], [*dict.fromkeys(interleaved(changed))]
        return self._typed[key]

    def _filled(self, value: Any, tool: str) -> Any:
        """With the tool's name for each free text, and its arguments for each open object."""
        if isinstance(value, dict):
            return {key: self._filled(item, tool) for key, item in value.items()} or self._arguments[tool]
        if isinstance(value, list):
            return [self._filled(item, tool) for item in value]
        return tool if isinstance(value, str) and value.startswith(BLANK) else value

    def _changed(self, value: Any) -> Iterator[Any]:
        """JSON that differs from `value` in one place."""
        if isinstance(value, dict):
            for key, item in value.items():
                yield from (value | {key: other} for other in self._changed(item))
                yield {name: kept for name, kept in value.items() if name != key}
        elif isinstance(value, list):
            yield from ([], value * 2, value[::-1])
            for index, item in enumerate(value[:3]):
                yield from ([*value[:index], other, *value[index + 1 :]] for other in self._changed(item))
        elif isinstance(value, str):
            arguments = [json.dumps(self._arguments[value])] if value in self._arguments else []
            yield from (UNKNOWN_TOOL, "", *arguments, *interleaved([texts[:3] for texts in self._matches]), None)
        elif isinstance(value, bool):
            yield not value
        elif value is not None:
            yield from (0, -1, value + 1, value + 0.5, 100, str(value), None)

    def _mutations(self, text: str) -> Iterator[str]:
        """The slips that a model makes with a format."""
        yield from (text[: len(text) // 2], text[:-1], f"Sure! {text} Anything else?", f"{text}\n{text}")
        yield from (f"```\n{text}\n```", text.lower(), text.upper(), text.replace("\n", "\r\n"))
        for name in self._arguments:
            yield from (text.replace(name, other) for other in (UNKNOWN_TOOL, *self._arguments) if name in text)
        if (value := _parsed(text)) is not None:
            yield from map(_written, self._changed(value))
        for found in [*NUMBER.finditer(text)][:4]:
            yield from (text[: found.start()] + x + text[found.end() :] for x in ("0", "-1", "1.5", "99", "many", ""))
        for separator in ("\n", " "):
            parts = text.split(separator)
            yield from (separator.join(parts[:n] + parts[n + 1 :]) for n in range(min(len(parts), 8)))


def _as_text(sample: Any, index: int) -> str:
    if isinstance(sample, str):
        return sample
    try:
        return _written(sample)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"samples[{index}] is neither text nor JSON ({error}). Give what the model says.") from error


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _written(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
