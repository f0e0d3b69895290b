"""The checkpoint and the artifact container."""

import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch
from runs import Lines, assert_identical, flip_byte

import train_gpt_golf as golf


def pack_tensors(tensors, facts):
    return safetensors.torch.save(golf.with_facts(tensors, facts))


PATH = Path("some.file")
FACTS = {"format_version": 1, "name": "é", "nested": {"rate": 0.1}}
TENSORS = {
    "integers": torch.arange(-128, 128, dtype=torch.int8).view(4, 8, 8),
    "transposed": torch.arange(6, dtype=torch.int8).view(2, 3).T,
    "constant": torch.full((50,), -3, dtype=torch.int8),
    "half": torch.tensor([[0.1, -65504]]).half(),
    "scalar": torch.tensor(7.0),
}
FORMATS = pytest.mark.parametrize(
    "pack, unpack",
    [
        (pack_tensors, lambda data: golf.unpack_tensors(data, PATH, 1)),
        (golf.pack_artifact, lambda data: golf.unpack_artifact(data, PATH)),
    ],
    ids=["checkpoint", "artifact"],
)


@FORMATS
@pytest.mark.parametrize("names", [list(TENSORS), ["half"], ["constant"]], ids=["all", "no integers", "one symbol"])
def test_round_trip(pack, unpack, names):
    tensors, facts = unpack(pack({name: TENSORS[name] for name in names}, FACTS))
    assert_identical(tensors, {name: TENSORS[name] for name in names})
    assert facts == FACTS


@FORMATS
def test_every_cut_is_refused_by_name(pack, unpack):
    data = pack(TENSORS, FACTS)
    for damaged in [*(data[:length] for length in range(len(data))), data + b"\0"]:
        with pytest.raises(golf.UserError, match=r"some\.file"):
            unpack(damaged)


@FORMATS
def test_every_flipped_bit_is_refused_by_name(pack, unpack):
    data = pack(TENSORS, FACTS)
    for position in range(len(data)):
        for bit in range(8):
            with pytest.raises(golf.UserError, match=r"some\.file"):
                unpack(data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :])


def test_other_versions_and_other_programs_files_are_refused(monkeypatch):
    with pytest.raises(golf.UserError, match="format version 2"):
        golf.unpack_tensors(pack_tensors(TENSORS, FACTS), PATH, 2)
    with pytest.raises(golf.UserError, match=r"some\.file"):
        golf.unpack_tensors(safetensors.torch.save({"weights": torch.ones(3)}), PATH, 1)
    with monkeypatch.context() as patch:
        patch.setattr(golf, "ARTIFACT_VERSION", 99)
        newer = golf.pack_artifact(TENSORS, {})
    with pytest.raises(golf.UserError, match="format version"):
        golf.unpack_artifact(newer, PATH)


def test_integers_take_no_more_than_their_entropy():
    noise = torch.randn(400_000, generator=torch.Generator().manual_seed(0))
    tensors = {name: (spread * noise).round().to(torch.int8) for name, spread in (("mlp", 2.696), ("embedding", 4.5))}
    assert len(golf.pack_artifact(tensors, {})) == pytest.approx(400_000 * (3.486 + 4.220) / 8, abs=1000)


def test_the_two_newest_checkpoints_are_kept_and_the_newest_whole_one_is_read(tmp_path):
    log = Lines()
    assert golf.newest_checkpoint(tmp_path, log) is None
    for step in (8, 9, 10, 100):
        golf.save_checkpoint(tmp_path, step, {"x": torch.tensor(step)}, {"note": "kept"})
    older, newer = sorted(tmp_path.iterdir())
    assert golf.newest_checkpoint(tmp_path, log) == ({"x": 100}, {"note": "kept", "format_version": 1, "step": 100})
    flip_byte(newer, -1)
    assert golf.newest_checkpoint(tmp_path, log)[1]["step"] == 10 and len(log) == 1 and newer.name in log[0]
    golf.save_checkpoint(tmp_path, 20, {"x": torch.tensor(20)}, {})  # the damaged one does not count as a copy
    assert older.exists() and golf.newest_checkpoint(tmp_path, log)[1]["step"] == 20


def test_only_changed_settings_are_named():
    golf.refuse_changes({"rate": 1}, {"rate": 1, "newer": 2})
    with pytest.raises(golf.UserError, match="because RATE was 1, not 2; SIZE was None, not 3:"):
        golf.refuse_changes({"rate": 1, "seed": 0, "size": None}, {"rate": 2, "seed": 0, "size": 3})


def test_signals_are_collected_and_the_handlers_come_back():
    numbers = [signal.SIGTERM, signal.SIGINT]
    handlers = list(map(signal.getsignal, numbers))
    with golf.deferred_signals() as received:
        for number in numbers:
            signal.raise_signal(number)
    assert received == numbers and list(map(signal.getsignal, numbers)) == handlers
