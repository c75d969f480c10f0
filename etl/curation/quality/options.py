"""The spec's key `quality`. Each default is the published one, and `null` switches a rule off."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from etl.curation.quality.stop_words import ENGLISH
from etl.errors import suggest
from etl.options import Count, OptionError, Options, Real, Whole
from etl.rows.rules import YamlText, one_or_more

# Raised when a release would judge or edit documents differently, which rebuilds them.
VERSION = 1

Share = Annotated[Real, Field(ge=0, le=1)] | None
Amount = Annotated[Real, Field(ge=0)] | None
Number = Annotated[Whole, Field(ge=0)] | None
Word = Annotated[YamlText, Field(pattern=r"^\S+$")]


class Gopher(Options):
    """Drop documents that are not prose. A token is a word or a punctuation mark."""

    min_words: Number = 50
    """The fewest words. Punctuation marks do not count."""
    max_words: Count | None = 100_000
    """The most words."""
    min_word_length: Amount = 3
    """The lowest mean length of the words, in characters."""
    max_word_length: Amount = 10
    """The highest mean length of the words."""
    max_hashes: Amount = 0.1
    """`#` signs for each token."""
    max_ellipses: Amount = 0.1
    """Ellipses for each token."""
    max_bullet_lines: Share = 0.9
    """The share of lines that start with `•` or `-`."""
    max_ellipsis_lines: Share = 0.3
    """The share of lines that end in an ellipsis."""
    min_alphabetic: Share = 0.8
    """The share of tokens that have a letter."""
    min_stop_words: Number = 2
    """How many different stop words a document has."""
    stop_words: Annotated[tuple[Word, ...], Field(min_length=1)] | None = None
    """The words that `min_stop_words` counts. By default eight English ones, which other languages need not have."""

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        for low, high in (("min_words", "max_words"), ("min_word_length", "max_word_length")):
            if getattr(self, high) is not None and (getattr(self, low) or 0) > getattr(self, high):
                raise OptionError(low, f"it is above `{high}`, so no document would be kept.")
        if (self.min_stop_words or 0) > len(set(self.stop_words or ENGLISH)):
            raise OptionError("min_stop_words", "there are not so many `stop_words`, so no document would be kept.")
        return self


class GopherRepetition(Options):
    """Drop documents that repeat themselves. Each option is the largest share allowed."""

    max_paragraphs: Share = 0.3
    """Of paragraphs: those that repeat an earlier one."""
    max_paragraph_characters: Share = 0.2
    """Of characters: those in such paragraphs."""
    max_lines: Share = 0.3
    """Of lines: those that repeat an earlier one."""
    max_line_characters: Share = 0.2
    """Of characters: those in such lines."""
    max_top_2gram: Share = 0.2
    """Of characters: those that the commonest two tokens in a row cover."""
    max_top_3gram: Share = 0.18
    """The same for three."""
    max_top_4gram: Share = 0.16
    """The same for four."""
    max_5grams: Share = 0.15
    """Of characters: those in runs of five tokens that repeat an earlier run."""
    max_6grams: Share = 0.14
    """The same for six."""
    max_7grams: Share = 0.13
    """The same for seven."""
    max_8grams: Share = 0.12
    """The same for eight."""
    max_9grams: Share = 0.11
    """The same for nine."""
    max_10grams: Share = 0.1
    """The same for ten."""


class C4(Options):
    """Remove lines that are not sentences, and drop documents of code, of filler or with little left."""

    max_word_length: Count | None = 1000
    """Remove lines with a longer word."""
    citations: bool = True
    """Remove `[1]`, `[edit]` and `[citation needed]`."""
    terminal_punctuation: bool = True
    """Remove lines that do not end as a sentence does."""
    min_line_words: Number = 3
    """Remove lines with fewer words."""
    lorem_ipsum: bool = True
    """Drop documents with this phrase."""
    javascript: bool = True
    """Remove lines with this word."""
    curly_bracket: bool = True
    """Drop documents with a `{`."""
    policy: bool = True
    """Remove lines about terms of use, privacy policies and cookies."""
    min_sentences: Number = 5
    """Drop documents with fewer left."""


class FineWeb(Options):
    """Drop documents that are lists or menus. Blank lines do not count."""

    min_punctuated_lines: Share = 0.12
    """The share of lines that end as a sentence does."""
    max_short_lines: Share = 0.67
    """The share of lines that are short."""
    short_line_length: Count = 30
    """The most characters in a short line."""
    max_line_characters: Share = 0.01
    """The share of characters in lines that repeat an earlier one."""
    max_newlines: Amount = 0.3
    """Line breaks for each token."""


Thresholds = Gopher | GopherRepetition | C4 | FineWeb


class RuleSet(Options):
    """A name, or a mapping from one name to the options that are changed."""

    gopher: Gopher | None = None
    gopher_repetition: GopherRepetition | None = None
    c4: C4 | None = None
    fineweb: FineWeb | None = None

    @model_validator(mode="before")
    @classmethod
    def _named(cls, given: Any) -> Any:
        given = {given: {}} if isinstance(given, str) else given
        if not isinstance(given, Mapping):
            return given
        if len(given) != 1:
            raise ValueError("each entry has one name, with its options below it, as in `gopher: {min_words: 20}`")
        [(name, options)] = given.items()
        if name not in cls.model_fields:
            raise OptionError("rules", f"there are no rules named `{name}`. {suggest(str(name), cls.model_fields)}")
        return {name: {} if options is None else options}

    @model_serializer(mode="wrap")
    def _only_the_named(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: options for name, options in dump(self).items() if options is not None}

    @property
    def named(self) -> tuple[str, Thresholds]:
        return next((name, options) for name, options in self if options is not None)


def _entries(given: Any) -> Any:
    return [{name: options} for name, options in given.items()] if isinstance(given, Mapping) else one_or_more(given)


class Quality(Options):
    """Drop documents of poor quality, by published rules."""

    column: str = "text"
    """The column of text."""
    rules: Annotated[tuple[RuleSet, ...], BeforeValidator(_entries), Field(min_length=1)]
    """Any of `gopher`, `gopher_repetition`, `c4` and `fineweb`, which apply in the order given."""
    sources: Annotated[tuple[str, ...], BeforeValidator(one_or_more), Field(min_length=1)] | None = None
    """The entries of `sources` that the rules apply to. By default all. They suit web pages, and not books or code."""

    @model_validator(mode="after")
    def _each_once(self) -> Self:
        names = [entry.named[0] for entry in self.rules]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"`rules` has `{twice[0]}` twice")
        return self
