import shutil

import demo
import pytest
import stdlib_prose
from data_commands import Dataset, contents, finish, start

from train_gpt_golf import UserError


def test_demo_builds_a_small_set_once(tmp_path, capsys):
    status, output = finish(start("demo", "--out", "my demo", cwd=tmp_path, HF_HUB_OFFLINE="1"))
    assert status == 0, output
    data = Dataset(tmp_path / "my demo/text")
    val = data.texts("val")
    assert (data.metadata["vocab_size"], len(val)) == (1024, 64)
    assert 15_000 < len(data.stream("val")) < 25_000 and max(map(len, data.ids("val"))) <= 1000
    assert sum(map(sum, data.byte_counts())) == data.metadata["val_bytes"] == len("".join(val).encode())
    train = data.texts("train")
    assert len(data.stream("train")) > 500_000 and not set(train) & set(val)
    assert "JSON (JavaScript Object Notation)" in "".join(train + val)
    assert "Assert statements are a convenient way" in "".join(train + val)

    written = {path: path.stat().st_mtime_ns for path in data.folder.iterdir()}
    demo.main(["--out", str(tmp_path / "my demo")])
    assert "already complete" in capsys.readouterr().out
    assert {path: path.stat().st_mtime_ns for path in data.folder.iterdir()} == written

    damaged = shutil.copytree(data.folder, tmp_path / "damaged/text")
    (damaged / "fineweb_train_000000.bin").unlink()
    before = contents(damaged)
    with pytest.raises(UserError, match="delete the folder to build it again"):
        demo.main(["--out", str(damaged.parent)])
    assert contents(damaged) == before


def test_modules_are_parsed_and_not_run(tmp_path):
    module = tmp_path / "module.py"
    module.write_text('"""Title\n=====\n"""\nraise SystemExit\nclass A:\n  def f():\n    """Two\n    lines."""\n')
    assert stdlib_prose.documents_in(module) == ["Title\nTwo lines."]
    module.write_text("print 'not Python 3'")
    assert stdlib_prose.documents_in(module) == []


def test_long_prose_is_cut_into_short_documents():
    assert [len(document) for document in stdlib_prose.pack(["word " * 500, "end"])] == [999, 999, 503]
