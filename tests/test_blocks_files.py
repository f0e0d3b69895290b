"""Files that are always whole, JSON with a version, and token shards."""

import os
import struct

import numpy as np
import pytest
from runs import write_shard

from train_gpt_golf import UserError, read_json, read_shard, replacing, write_json


def test_a_file_is_replaced_only_once_it_is_whole(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == ["file"]
    with replacing(path) as temporary:
        temporary.write_text("new")
        assert path.read_text() == "old"
    assert path.read_text() == "new" and os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize("value", [{"format_version": 3, "text": "é😀"}, {"from": "a peer, without a version"}])
def test_json_round_trip(tmp_path, value):
    write_json(tmp_path / "facts.json", value)
    assert read_json(tmp_path / "facts.json", 3) == value


@pytest.mark.parametrize("data", [b"", b'{"a": ', b"\xff\xfe\xfd", b"[1]", b'{"format_version": 2}'])
def test_bad_json_is_refused_by_name(tmp_path, data):
    (tmp_path / "facts.json").write_bytes(data)
    with pytest.raises(UserError, match=r"facts\.json"):
        read_json(tmp_path / "facts.json", 1)


def shard(tokens, magic=20240520, version=1):
    return struct.pack(f"<256i{len(tokens)}H", magic, version, len(tokens), *[0] * 253, *tokens)


@pytest.mark.parametrize("tokens", [[1, 0, 258, 65535], []])
def test_shards_have_the_peers_format(tmp_path, tokens):
    write_shard(tmp_path / "a.bin", np.array(tokens))
    assert (tmp_path / "a.bin").read_bytes() == shard(tokens)
    assert read_shard(tmp_path / "a.bin").tolist() == tokens


BAD = {"empty": b"", "half a header": shard([1])[:8], "cut": shard([1, 2])[:-1], "too long": shard([1, 2]) + b"\0\0"}
BAD |= {"magic": shard([1], magic=20240521), "version": shard([1], version=7)}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_shard_is_refused_by_name(tmp_path, fault):
    (tmp_path / "a.bin").write_bytes(BAD[fault])
    with pytest.raises(UserError, match=r"a\.bin"):
        read_shard(tmp_path / "a.bin")
