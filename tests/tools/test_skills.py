import pytest

from openagents import Agent, ConfigError
from openagents.testing import scripted


def offered(folder, **files):
    for name, content in files.items():
        (folder / name).mkdir()
        (folder / name / "SKILL.md").write_bytes(content if isinstance(content, bytes) else content.encode())
    llm = scripted("done")
    Agent(llm=llm, tools=[{"type": "skills", "config": {"paths": [str(folder)]}}]).run_sync("Go")
    return llm.requests[0].tools[0].description.splitlines()[1:]


@pytest.mark.parametrize(
    ("front_matter", "description"),
    [
        ("description: Use when: the user asks", "Use when: the user asks"),
        ("description: Triggers:\n  forms: all\n  tables\nlicense: MIT", "Triggers: forms: all tables"),
        ("description: Note: a line that\nwraps", "Note: a line that wraps"),
        ("description: [beta] Fills forms", "[beta] Fills forms"),
        ('description: "Fill" a form', '"Fill" a form'),
        ("description: `pdf` forms", "`pdf` forms"),
        ("description: Fixes bug #12 in C#", "Fixes bug #12 in C#"),
        ("description: Forms # a comment\n# another", "Forms"),
        ("description: 'Quoted: # whole'\nargument-hint: [a] [b]", "Quoted: # whole"),
        ("description: >-\n  Folded:\n  text\nmetadata:\n\tname: other", "Folded: text"),
        ("Description:Forms", "Forms"),
        ("description：填写: 表格", "填写: 表格"),
    ],
)
def test_front_matter_is_read_as_people_write_it(tmp_path, front_matter, description):
    text = f"\ufeff---\nname: pdf\n{front_matter}\n---\nBody".replace("\n", "\r\n")
    assert offered(tmp_path, forms=text) == [f"- pdf: {description}"]


def test_a_bad_skill_is_named_and_left_out(tmp_path, caplog):
    good = "---\nname: a\ndescription: Good\n---\n"
    assert offered(tmp_path, a=good, twin=good, bare="# Title", binary=b"\xff\xfe") == ["- a: Good"]
    assert all(str(tmp_path / name / "SKILL.md") in caplog.text for name in ("twin", "bare", "binary"))


def test_having_no_usable_skill_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match="must start"):
        offered(tmp_path, bare="# Title")
