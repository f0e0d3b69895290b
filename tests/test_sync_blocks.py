"""The scripts' shared blocks are equal, and the tool that keeps them so."""

import shutil
import sys

import pytest
import sync_blocks
from runs import execute


def block(name, body):
    return f"# >>> shared: {name}\n{body}\n# <<< shared: {name}\n"


@pytest.fixture
def tool(tmp_path):
    """Runs a copy of the tool, whose scripts are those in tmp_path."""
    (tmp_path / "tools").mkdir()
    path = shutil.copy(sync_blocks.__file__, tmp_path / "tools")
    return lambda *arguments: execute([sys.executable, path, *arguments], tmp_path)


def test_the_projects_copies_are_equal():
    assert "settings parser" in sync_blocks.blocks(sync_blocks.ROOT / "train_gpt_golf.py")
    assert sync_blocks.differing(sync_blocks.ROOT) == []


def test_an_edit_reaches_the_scripts_that_carry_the_block_and_changes_nothing_else(tmp_path, tool):
    edited, own = block("log", r'text = "\1 \g<0> \n é"'), block("log file", "own = 1")
    scripts = {"a.py": edited + block("only here", "x = 1"), "b.py": f"top\n{own}{block('log', 'old')}end", "c.py": own}
    for name, text in scripts.items():
        (tmp_path / name).write_text(text, "utf-8")
    assert tool("--check") == ([1], "", "'log' differs between a.py and b.py\n")
    assert tool("a.py") == ([0], "updated b.py\n", "")
    assert {name: (tmp_path / name).read_text("utf-8") for name in scripts} == scripts | {
        "b.py": f"top\n{own}{edited}end"
    }
    assert tool("--check") == ([0], "", "")
    assert tool("b.py") == ([0], "all copies were equal\n", "")


BROKEN = {"unclosed": "# >>> shared: log\n", "unopened": "# <<< shared: log\n", "twice": 2 * block("log", "x")}
BROKEN |= {"nested": block("log", block("inner", "x")), "misnamed": "# >>> shared: log\n# <<< shared: logs\n"}


@pytest.mark.parametrize("fault", BROKEN)
def test_broken_markers_are_refused_before_anything_is_written(tmp_path, tool, fault):
    for name, text in {"a.py": block("log", "new"), "b.py": block("log", "old"), "c.py": BROKEN[fault]}.items():
        (tmp_path / name).write_text(text)
    assert "c.py" in tool("a.py").refusal() and "c.py" in tool("--check").refusal()
    assert (tmp_path / "b.py").read_text() == block("log", "old")


def test_a_missing_script_is_refused_by_name(tool):
    assert "absent.py" in tool("absent.py").refusal()
