import pytest

from service.api.arguments import flags_in, value_of, without_words, words_of


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ("--key-name=a=b", "a=b"),
        ("--key-name a", "a"),
        ("-key_name a", "a"),
        ("--key-name=a --key-name b", "b"),
        ("--key-name= a", ""),
        ("--key-name --other", ""),
        ("--key-name", ""),
        ("--other-key-name=a key-name=a --key-names=a", None),
    ],
)
def test_a_flag_is_read_however_it_is_written(words, value):
    assert value_of(words.split(), "--key-name") == value


def test_a_flag_goes_with_its_value_even_if_that_is_in_args():
    container = {"command": ["plugin", "--key"], "args": ["a", "--debug"]}
    key, debug = flags_in(words_of(container))
    assert (key.value, debug.value) == ("a", None)
    assert without_words(container, set(key.words)) == {"command": ["plugin"], "args": ["--debug"]}
