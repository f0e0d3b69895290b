"""The script's loss and gradients against the plain model, with each option."""

import pytest
from binary_reference import loss_and_gradients
from binary_runs import MODEL_OPTIONS, STREAM, packed, parsed, scrambled_model
from medium_runs import distance

import train_gpt_binary as binary

SEQUENCES = STREAM[:34].reshape(2, 17)


def model_with(option):
    """Its cap is low, so that these logits reach the part in which the two shapes differ."""
    return scrambled_model(**{"logit_softcap": 2.0} | parsed(option))[1]


def assert_agrees(model, sequences=SEQUENCES):
    count, (expected, gradients) = sequences[:, 1:].size, loss_and_gradients(model, sequences)
    assert model.learn(packed(sequences)).item() / count == pytest.approx(expected, rel=1e-6)
    assert gradients.keys() == binary.parts_of(model.cfg, model.untied).keys()
    distances = {name: distance(model.w[name].grad / count, gradient) for name, gradient in gradients.items()}
    assert all(value < 1e-4 for value in distances.values()), distances


@pytest.mark.parametrize("option", ["", *MODEL_OPTIONS])
def test_loss_and_gradients(option):
    assert_agrees(model_with(option))


def test_after_untying():
    _, model = scrambled_model(untie_at_fraction=0.5, tie_embeddings=2, embed_rank=6)
    model.untied = True
    assert_agrees(model)


def test_with_the_records_heads_beyond_position_256():
    shape = {"model_dim": 192, "num_heads": 2, "num_kv_heads": 1, "num_layers": 2, "bitnet_group_size": 128}
    assert_agrees(scrambled_model(**shape, train_seq_len=300, yarn_max_len=600)[1], STREAM[None, :301])


@pytest.mark.parametrize("length", [3, 32])
def test_with_sequences_of_another_length(length):
    _, model = scrambled_model(seq_len_start=length, mtp_heads=2, refiner=True, refiner_kernel=5, bigram_hash=True)
    assert_agrees(model, STREAM[: 2 * length + 2].reshape(2, -1))


def test_with_the_head_in_chunks(monkeypatch):
    monkeypatch.setattr(binary, "HEAD_ROWS", 5)
    assert_agrees(scrambled_model(mtp_heads=1)[1])


@pytest.mark.parametrize("option", MODEL_OPTIONS)
def test_each_option_changes_the_gradient_at_the_same_weights(option):
    models = model_with(""), model_with(option)
    for model in models:
        model.learn(packed(SEQUENCES))
    plain, changed = (model.w["keep"].grad[0] for model in models)
    assert distance(changed, plain) > 1e-3
