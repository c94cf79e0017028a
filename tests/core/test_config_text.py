"""A config's text means what JSON5 says, by whichever parser it is read."""

import json

import json5
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from openagents import ConfigError, load_config
from openagents.config.source import read_config

PIECES = [*"[]{},:1 \n\r\\/*'\"", "\u2028", "//", "/*", "*/", '"a"', '"a":', '"//,]"', '"\\""', "'/*'", "b:", "NaN"]
GAPS = st.sampled_from(["", " ", "\n", '// "x, ]\n', "/* ' , } */", "/**/", "/*/*/", ","])
SCALARS = st.sampled_from(["1", "-2.5e3", "null", '"http://x/*y*/"', '"\\\\"', '"\\",]"', "'//'", '"\\ud83d\\ude00"'])


def containers(values):
    items = st.lists(st.tuples(GAPS, values, GAPS).map("".join), max_size=3)
    arrays = st.builds(lambda each, end: f"[{','.join(each)}{end}]", items, GAPS)
    members = items.map(lambda each: [f'"{key}":{item}' for key, item in zip("aba", each, strict=False)])
    return arrays | st.builds(lambda each, end: f"{{{','.join(each)}{end}}}", members, GAPS)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("config") / "agent.json"


@settings(max_examples=100)
@given(text=st.recursive(SCALARS, containers, max_leaves=4) | st.lists(st.sampled_from(PIECES)).map("".join))
@example(text="[,]")
@example(text="{/**/,}")
@example(text="[1,,]")
@example(text="[1/**/2]")
@example(text="[1] /* never ends")
@example(text="[1, // ends here\u2028 2\n]")
@example(text='{"a": 1, "a": 2}')
def test_it_reads_as_json5_does(path, text):
    path.write_text(text, encoding="utf-8")
    try:
        expected = json.dumps(json5.loads(path.read_text(encoding="utf-8"), allow_duplicate_keys=False))
    except ValueError:
        with pytest.raises(ConfigError):
            read_config(path)
    else:
        assert json.dumps(read_config(path)) == expected


@pytest.mark.parametrize("depth", [40, 500, 50_000])
def test_deep_nesting_is_refused(path, depth):
    path.write_text('{"tools": ' + "[" * depth + "]" * depth + "}")
    with pytest.raises(ConfigError, match="32 levels"):
        load_config(path)
