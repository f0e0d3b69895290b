"""The settings parser, on a schema of its own."""

from dataclasses import dataclass

import pytest

from train_gpt_golf import UserError, given_settings, setting, typo_warnings


@dataclass(frozen=True)
class Schema:
    num_steps: int = setting(10, "steps to take", low=1, high=100)
    rate: float = setting(0.5, "a share, where 1 is 100%")
    fast: bool = setting(True, "hurry")
    limit: int | None = setting(None, "most tokens")
    colour: str = setting("red", "of the text", choices=("red", "blue"))
    title: str = setting("", "free text")


def given(*flags, **variables):
    return given_settings(Schema, flags, variables)


def test_values_get_their_fields_types():
    values = given("--rate", "1", "--title=a b", NUM_STEPS="1_0", FAST="False", LIMIT="0", COLOUR="blue", HOME="/")
    assert values == {"num_steps": 10, "rate": 1.0, "fast": False, "limit": 0, "colour": "blue", "title": "a b"}
    assert [type(value) for value in values.values()] == [int, float, bool, int, str, str]


def test_a_flag_beats_a_variable_even_a_bad_one():
    assert given("--num-steps=3", NUM_STEPS="4") == given("--num-steps", "3", NUM_STEPS="x") == {"num_steps": 3}


def test_an_empty_variable_is_unset():
    assert given(NUM_STEPS="", TITLE="") == {}


def test_the_bounds_are_allowed():
    assert [given(NUM_STEPS=text)["num_steps"] for text in ("1", "100")] == [1, 100]


@pytest.mark.parametrize(
    "name, texts, allowed",
    [
        ("NUM_STEPS", ["0", "101", "2.5", "ten", "9" * 400], "a whole number from 1 to 100"),
        ("RATE", ["-0.1", "nan", "inf", "1,5"], "a number from 0 up"),
        ("FAST", ["2", "maybe"], "0 or 1"),
        ("COLOUR", ["green", "RED"], "one of red, blue"),
    ],
)
def test_a_bad_value_is_refused_with_its_name_and_what_is_allowed(name, texts, allowed):
    for text in texts:
        with pytest.raises(UserError, match=f"^{name}='{text}'.*{allowed}$"):
            given(**{name: text})


@pytest.mark.parametrize("argument", ["--num", "--num_steps=3", "stray"])
def test_an_unknown_argument_is_refused(argument):
    with pytest.raises(UserError, match=f"{argument} is not a setting"):
        given(argument)


def test_a_flag_without_a_value_gets_one_message():
    with pytest.raises(UserError, match="--rate"):
        given("--rate")


def test_help_gives_meanings_choices_and_defaults(capsys):
    with pytest.raises(SystemExit, match="0"):
        given("--help")
    text = " ".join(capsys.readouterr().out.split())
    assert "--rate RATE a share, where 1 is 100% [0.5]" in text and "of the text: red, blue [red]" in text


@pytest.mark.parametrize(
    "name", ["NUM_STEP", "UM_STEPS", "NUMSTEPS", "NUM_STEPSS", "NUM_STOPS", "NUM_STPES", "UNM_STEPS"]
)
def test_one_typo_gets_a_warning(name):
    (warning,) = typo_warnings(Schema, [name])
    assert f" {name} " in warning and warning.endswith("did you mean NUM_STEPS?")


def test_known_and_distant_names_get_none():
    assert typo_warnings(Schema, ["NUM_STEPS", "NUM_STE", "NUM_SPETS", "NUM_STEPS_2", "PATH", "_", ""]) == []
