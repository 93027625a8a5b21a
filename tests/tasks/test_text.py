"""A span marks the same words, however a tokenizer cuts them."""

import re
from dataclasses import dataclass

import pytest

from toylab import UserError
from toylab.tasks.text import Encoded, example_from_text
from toylab.tasks.vocabulary import COMMON_TAGS, Vocabulary, VocabularyTokenizer


@dataclass
class Cutting:
    """A pretrained tokenizer, whose tokens are the matches of a pattern."""

    pattern: str

    def encode(self, text):
        starts, stops = zip(*(match.span() for match in re.finditer(self.pattern, text)), strict=True)
        return Encoded(starts, starts, stops, subwords=True)

    def pieces(self, tokens):
        raise NotImplementedError


WORDS, PIECES, LETTERS = Cutting(r" ?\w+|."), Cutting(r" ?[a-zA-Z]{1,5}|."), Cutting(".")


def marked(tokenizer, text, marker):
    """The characters at which the marked runs begin."""
    example = example_from_text(tokenizer, text, {"it": marker})
    return [example.tokens[run.start] + (text[example.tokens[run.start]] == " ") for run in example.spans["it"]]


@pytest.mark.parametrize("tokenizer", [WORDS, PIECES, LETTERS], ids=["words", "pieces", "letters"])
def test_a_substring_stands_for_whole_words(tokenizer):
    assert marked(tokenizer, "ferry pilots, a ferry pilot's cap", "ferry pilot") == [16]
    assert marked(tokenizer, "Box 12, Box 1, Box 21.", "Box 1") == [8]
    assert marked(tokenizer, "Box 12, Box 1, Box 21.", "1") == [12]
    with pytest.raises(UserError, match="only a part of one word"):
        marked(tokenizer, "Box 12", "Box 1")


def test_a_word_takes_in_its_decimals_and_its_accents():
    assert marked(LETTERS, "1.5 2.1 1. 0,1,2", "1") == [8, 13]
    assert marked(LETTERS, "cafe\u0301 cafe", "cafe") == [6]
    assert marked(LETTERS, "कमी कम।", "कम") == [4]


def test_a_pattern_may_match_within_a_word_but_not_within_a_token():
    assert marked(LETTERS, "12 7", re.compile(r"\d")) == [0, 1, 3]
    with pytest.raises(UserError, match="only a part of a token in '12'"):
        marked(WORDS, "12 7", re.compile(r"\d"))


def test_a_script_without_spaces_has_no_ends_of_words_to_go_by():
    assert marked(LETTERS, "我住在北京很久", "北京") == [3]


def test_each_token_of_a_toy_model_stands_alone_in_the_prompt_and_in_the_output():
    tokenizer = VocabularyTokenizer(Vocabulary([*COMMON_TAGS, "<Char>", *"abc"]))
    example = example_from_text(tokenizer, "<Char>acabc", {"word": "cab", "letter": "a"}, output="bbca")
    assert example.positions("word") == [2, 3, 4]
    assert example.positions("letter") == [1, 3, 9]
    with pytest.raises(UserError, match="a compiled pattern"):
        example_from_text(tokenizer, "abc", {"it": [1, 2]})
