"""Judge the fields that no layout reads. Metadata passes, and anything else is an error that suggests config lines."""

import re
from enum import Enum
from functools import lru_cache

from infctx.config.data import DataOptions
from infctx.data.formats.cells import (
    ANSWER_NAMES,
    SPEAKER_FIELDS,
    WEIGHTS,
    Cells,
    adding,
    as_flag,
    as_json,
    is_filled,
    leaves,
    name_words,
    names_an_answer,
    parsed,
)
from infctx.data.formats.chat import ROLES, SYSTEM_COLUMNS, holds_turns
from infctx.data.formats.columns import REASONING_COLUMNS, is_reasoning_setting
from infctx.data.formats.layouts import QUESTIONS
from infctx.data.formats.types import CHAT, MULTI_COLUMN, TEXT, TOKENS
from infctx.data.sources.row import Number, plain
from infctx.errors import UserError, did_you_mean

UNANSWERED = (TEXT, TOKENS, "")
"""The formats whose rows have no prompt and answer. A row with nothing to read has the empty name."""


class NoLayout(UserError):
    """A row fits no layout."""


class Kind(Enum):
    """What a field holds, as an error says it."""

    FLAG = "a mask or a flag, which may say what not to train"
    TURNS = "turns of a chat"
    MEDIA = "media, which cannot be trained"
    ANSWER = "an answer"
    INPUT = "text that the answer may depend on"


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A field is judged by the last word of its name, so model_response is an answer and response_id is not.
_ANSWERS = _words("answer response reply output completion target solution chosen")
_ANSWERS |= _words("answers responses replies outputs completions targets solutions generations")
_TURNS = _words("history messages conversation conversations dialog dialogue dialogues chat turns")
_MEDIA = _words("image images img imgs picture pictures photo photos audio audios speech video videos")
_LOCATIONS = _words("url urls uri path paths file files filename name data bytes base64 list")
_INPUTS = _words("context contexts passage passages document documents choices options tools functions")
_INPUTS |= {*SYSTEM_COLUMNS, *REASONING_COLUMNS, "complex_cot", "thought", "thoughts"}
_INPUTS |= {"chat_template_kwargs"}  # TRL's place for a row's instructions and tools.
_QUESTIONS = _words("instruction input question")
_CALLS = _words("tool_calls function_call function_calls tool_call tool_results tool_responses")
_WEIGHTS = {*WEIGHTS, "weights", "loss_weights", "kto_tag"}
_MASKS = _words("mask masks masked")
_TRAINING = _MASKS | _words("loss train training trained trainable untrained learn supervise supervised")
_NEGATIONS = _words("no not dont non skip ignore exclude excluded drop without untrained")
_BAD = _words("incorrect bad wrong undesirable rejected")
_RATINGS = _BAD | _words("correct good desirable accepted chosen preferred")
# These mark an answer that is there to be left out.
_NOT_WANTED = _words("rejected non negative bad wrong incorrect")
# A name that starts with one of these describes a thing rather than holds it.
_ABOUT = _words("has is num n id type lang language source score docker container")
# Beside a word for training or masking, these choose a part of the row.
_PARTS = _words("turns only start indices")

_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?")
_ID = re.compile(r"(?=.{0,80}(\d|_|/|\.\w))[\w./:-]{1,200}", re.ASCII)
_DATA_URL = ("data:image/", "data:audio/", "data:video/")
_LONGEST_LABEL = 40

_METADATA = re.compile(r"(.*[_ ])?(id|uuid|idx|index|url|source|date|timestamp|category|language|lang|license|split)")
_PROMPT_COLUMNS = _words("text system instruction context passage input question prompt")
_NEEDED_LISTS = _words("choices options context contexts passages documents answers tools") | {*ANSWER_NAMES}
_FUNCTION = "convert the rows in Python with data.row_function (see docs/data-formats.md)"


class UnreadFields:
    def __init__(self, options: DataOptions) -> None:
        self._seen: set[str] = set()
        # In these formats, the config has chosen the fields of the turns, or the columns. Others never stop the build.
        self._turns_named = {name for name in (options.custom_text_key, options.conversation_format) if name}
        if options.multi_column_keys:
            self._turns_named |= {MULTI_COLUMN, ""}
        others = {CHAT: options.chat_key, TEXT: options.multi_column_keys == []}  # [] asks for the text instead.
        self._columns_named = self._turns_named | {name for name, is_named in others.items() if is_named}

    def check(self, row: Cells, format: str) -> list[str]:
        """Return the filled, unread fields that no earlier row had, by name. Raise if any bears on training."""
        labels = []
        for cells in (row, *row.nested):
            if not cells.has_unread:
                continue
            problems: dict[str, Kind] = {}
            within = f" (in {cells.place.split()[0]}s)" if cells.place else ""
            is_judged = format not in (self._turns_named if within else self._columns_named)
            for spelling, value in cells.values.items():
                name, _, suspected = _suspicions(spelling)
                if name in cells.read and name in cells.names:
                    continue
                if (label := spelling + within) not in self._seen and is_filled(value):
                    self._seen.add(label)
                    labels.append(label)
                is_metadata = not suspected and isinstance(value, str) and not value.startswith(("[", "{", "data:"))
                if is_metadata or not is_judged or name in cells.ignored or not is_filled(value):
                    continue
                held = _kind(spelling, value, format)
                if format == TOKENS:  # Text beside ids is their source. In special_tokens_mask, 0 marks usual tokens.
                    is_mask = held is Kind.FLAG or (isinstance(value, list) and "-100" in value)
                    held = Kind.FLAG if is_mask and name != "special_tokens_mask" else None
                if held and (held in (Kind.FLAG, Kind.MEDIA) or not _repeats(value, row)):
                    problems[spelling] = held
            if problems:
                raise _error(cells, problems, format not in UNANSWERED)
        return labels


@lru_cache(maxsize=1024)
def _suspicions(spelling: str) -> tuple[str, tuple[str, ...], frozenset[Kind]]:
    """Return a name in plain form, its words, and what a field of that name may hold."""
    name, words = plain(spelling), name_words(spelling)
    while len(words) > 1 and (words[-1].isdigit() or len(words[-1]) == 1 or words[-1] == "text"):
        del words[-1]  # As in response_a, image_1 and answer_text.
    last = words[-1] if words else ""
    suspected = {
        Kind.FLAG: name in (*_WEIGHTS, "labels") or last in _RATINGS or not _TRAINING.isdisjoint(words),
        Kind.TURNS: last in _TURNS,
        Kind.MEDIA: last in _MEDIA or (last in _LOCATIONS and len(words) > 1 and words[-2] in _MEDIA),
        Kind.ANSWER: last in _ANSWERS or name in _CALLS or name == "summary",
        Kind.INPUT: name in _INPUTS or name in _QUESTIONS,
    }
    return name, tuple(words), frozenset(kind for kind, holds in suspected.items() if holds)


def _kind(spelling: str, cell: object, format: str) -> Kind | None:
    name, words, suspected = _suspicions(spelling)
    value, has_answer = parsed(cell), format not in UNANSWERED
    if not suspected and not isinstance(value, list | dict):
        return Kind.MEDIA if isinstance(value, str) and value.startswith(_DATA_URL) else None
    if Kind.FLAG in suspected and _marks_untrained(name, words, value, has_answer):
        return Kind.FLAG
    if not _NOT_WANTED.isdisjoint(words) or "original" in words:
        return None
    # Some tools keep their masks in an object such as `metadata`.
    fields = value.items() if has_answer and isinstance(value, dict) else ()
    if any(_kind(key, inner, format) is Kind.FLAG for key, inner in fields if is_filled(inner)):
        return Kind.FLAG
    if isinstance(first := value[0] if isinstance(value, list) and value else value, dict):
        # An author and a text make no turn, since citations and comments have those too.
        has_role = any(plain(first[field]) in ROLES for field in SPEAKER_FIELDS if field in first)
        if (
            first.keys() >= {"role", "content"}
            or first.keys() >= {"from", "value"}
            or (has_role and holds_turns(first))
        ):
            return Kind.TURNS
        if first.keys() == {"bytes", "path"} or ("bytes" in first and Kind.MEDIA in suspected):
            return Kind.MEDIA
    if not suspected or words[0] in _ABOUT:
        return None
    items = leaves(value)
    if all(map(_is_scalar, items)):  # Under a name such as `answer`, a number is the answer.
        is_answer = len(words) == 1 and words[0] in ("answer", "response", "reply", "output", "completion", "solution")
        return Kind.ANSWER if is_answer else None
    # A web page's text stands without the link to its image.
    is_link = not has_answer and len(words) > 1 and all(str(text).startswith("http") for text in items)
    is_id = isinstance(value, str) and _ID.fullmatch(value)
    if Kind.MEDIA in suspected and not is_link:
        return Kind.MEDIA
    if Kind.TURNS in suspected and (isinstance(value, list) or (has_answer and not is_id)):
        return Kind.TURNS
    # A one-word target is a class, and a summary beside an answer describes the row.
    is_class = words[-1] in ("target", "targets") and all(map(_is_label, items))
    if Kind.ANSWER in suspected and not is_class and not (name == "summary" and has_answer):
        return Kind.ANSWER
    # Beside a chat, a question or an input is what its first turn was made from.
    is_origin = name in _QUESTIONS and (_is_label(value) or (format == CHAT and name != "instruction"))
    is_setting = isinstance(value, str) and is_reasoning_setting(value)
    return Kind.INPUT if Kind.INPUT in suspected and has_answer and not (is_origin or is_setting or is_id) else None


def _marks_untrained(name: str, words: tuple[str, ...], value: object, has_answer: bool) -> bool:
    items, first, last = value if isinstance(value, list) else [value], words[0], words[-1]
    if last in _RATINGS or name == "labels":  # Beside plain text, these are classes.
        flags = (as_flag(item, numbers=first == "is") for item in items)
        return has_answer and len(words) <= 2 and (last in _BAD) in flags
    if name in ("weight", "weights", "sample_weight") and not has_answer and not isinstance(value, list):
        return False
    if any(isinstance(item, list | dict) for item in items):  # Ranges of text, perhaps.
        return first in _TRAINING or last in _MASKS | {"weights"}
    scalars = (as_flag(item) for item in items if _is_scalar(item))
    if name in ("mask", "masks"):  # Either value may be the one that hides.
        return any(map(_is_scalar, items))
    if name in _WEIGHTS or last in ("mask", "masks") or (isinstance(value, list) and not _MASKS.isdisjoint(words)):
        return not all(scalars)
    if not _PARTS.isdisjoint(words) and first not in _ABOUT:  # As in train_turns: [3], or loss_start: 12.
        return any(flag is not False for flag in scalars)
    hides = not _NEGATIONS.isdisjoint(words) or first in _MASKS or last == "masked"
    # In train_index or val_loss, a 0 is no flag.
    numbers = last in _TRAINING - {"loss"} or not {"is", "should", "on", "in", "for"}.isdisjoint(words)
    return first != "in" and any(as_flag(item, numbers=numbers) == hides for item in items)


def _is_scalar(value: object) -> bool:
    """Return whether it is a number or a boolean, which a CSV file holds as text."""
    return not isinstance(value, str) or bool(_NUMBER.fullmatch(value)) or as_flag(value) is not None


def _is_label(value: object) -> bool:
    return isinstance(value, str) and len(value) <= _LONGEST_LABEL and len(value.split()) == 1


def _repeats(value: object, cells: Cells) -> bool:
    """Return whether all of a field's text is in what was read, apart from spacing and letter case."""
    texts = cells.texts_read()
    if isinstance(value, str) and (value in texts or (len(value) > _LONGEST_LABEL and any(value in t for t in texts))):
        return True
    value = parsed(value)
    wanted = [leaf for leaf in leaves(value) if not (isinstance(value, list | dict) and _is_scalar(leaf))]
    missing = [_normalized(str(leaf)) for leaf in wanted if leaf not in texts]
    whole = "\n".join(map(_normalized, texts)) if missing else ""
    return all(_occurs(text, whole) for text in missing)


def _normalized(text: str) -> str:
    return " ".join(text.split()).casefold()


def _occurs(text: str, whole: str) -> bool:
    """Search for `text` in `whole`. A short answer such as B or 12 counts only as a separate word."""
    if len(text) > _LONGEST_LABEL or not text.isascii():
        return text in whole
    start = -1
    while (start := whole.find(text, start + 1)) >= 0:
        neighbors = whole[max(start - 1, 0) : start] + whole[start + len(text) : start + len(text) + 1]
        if not any(each.isascii() and each.isalnum() for each in neighbors):
            return True
    return False


def _error(cells: Cells, problems: dict[str, Kind], has_answer: bool) -> UserError:
    noun = "field" if cells.place else "column"
    facts = ", and ".join(f"the {noun} {name!r} holds {kind.value}" for name, kind in problems.items())
    name, kind = next(iter(problems.items()))
    remedy = "To use it, or to drop such rows, convert the rows with data.row_function."
    if kind is Kind.TURNS and not cells.place and holds_turns(cells.values[name]) and not has_answer:
        remedy = f"To train these turns instead, set data.chat_key: {as_json(name)}."
    remedy += f" To train without it, {cells.ignoring(*map(plain, problems))}"
    if kind is Kind.ANSWER and not has_answer and (advice := columns_advice(cells, answer=name)):
        ignored = as_json(sorted({*cells.ignored, *map(plain, problems)}))
        remedy = f"{advice}\nOr, to train the text alone, set data.ignore_fields: {ignored}."
    pronoun = "it" if len(problems) == 1 else "them"
    return cells.error(f"{facts}, but the row's layout does not read {pronoun}.\n{remedy}")


def no_layout(cells: Cells, options: DataOptions) -> NoLayout:
    named = ("custom_text_key", "conversation_key", "chat_key", "multi_column_keys", "ignore_fields", "row_function")
    wanted = "".join(f" data.{key} is {value!r}." for key in named if (value := getattr(options, key)))
    if options.custom_text_key:
        wanted += did_you_mean(options.custom_text_key, cells.values)
    error = cells.error(
        f"the row has the columns {list(cells.values)}, but needs text, or prompt and completion, or instruction and "
        f"output, or a chat in messages or conversations.{wanted}\n{_layout_advice(cells, options)}"
    )
    return NoLayout(*error.args)


def _layout_advice(cells: Cells, options: DataOptions) -> str:
    columns, texts = list(cells.values), _text_columns(cells)
    if len(columns) == 1 and any(separator in columns[0] for separator in ";\t|"):
        delimiter = as_json(max(";\t|", key=columns[0].count))
        return f"For a CSV file with another separator, set data.source_dataset_params: {{delimiter: {delimiter}}}."
    if not options.custom_text_key:
        if chats := [name for name in columns if holds_turns(cells.values[name])]:
            key = "conversation_key" if options.conversation_format else "chat_key"
            return f"To train on the chat in {chats[0]!r}, {adding(**{key: chats[0]})}"
        if lists := _needed_lists(cells):
            return f"No key can lay out a list or an object such as {lists[0]!r}, so {_FUNCTION}."
        if advice := columns_advice(cells):
            if cells.first(("prompt", *QUESTIONS)) and cells.first(("output", "response", "answer")):
                advice += "\nFor a chat model, set data.alpaca_as_chat: true instead, for User and Assistant turns."
            return f"{advice}\nOr name a single column to train on in data.custom_text_key, or {_FUNCTION}."
        if len(texts) == 1 and plain(texts[0]) in ("prompt", *QUESTIONS):
            return (
                f"No column holds an answer to {texts[0]!r}. Add one, leave this row or file out, or {_FUNCTION}.\n"
                f"To train on the questions alone, in every row, set data.custom_text_key: {as_json(texts[0])}."
            )
    if not texts:
        return f"No column holds plain text, so {_FUNCTION}."
    longest = max(texts, key=lambda name: len(cells.values[name]))
    return f"To train on {longest!r}, {adding(custom_text_key=longest)}\nOr {_FUNCTION}."


def columns_advice(cells: Cells, answer: str | None = None) -> str | None:
    """Return the keys that train one text column after all others, or None if the row has no two such columns."""
    texts = _text_columns(cells)
    answers = [name for name in texts if plain(name) in ANSWER_NAMES] or [*filter(names_an_answer, texts)]
    answer = answer or next(iter(answers or texts[-1:]), None)
    if answer not in texts or _needed_lists(cells):
        return None
    others = [name for name in texts if name != answer and name not in answers]
    # A column after the answer is more often a note on it than its question.
    asking = [name for name in others if texts.index(name) < texts.index(answer) or plain(name) in _PROMPT_COLUMNS]
    sources = [name for name, cell in cells.values.items() if plain(name) == "source" and isinstance(cell, str)]
    keys = [*(asking or others or sources), answer]
    lines = adding(
        multi_column_keys=keys,
        multi_column_prefix=[f"{key.strip().capitalize()}:\n" for key in keys],
        multi_column_train_mask=[key == answer for key in keys],
        multi_column_separator="\n\n",
    )
    return f"To train the model to write {answer!r}, {lines}" if len(keys) > 1 else None


def _needed_lists(cells: Cells) -> list[str]:
    """Return the columns that a row would make no sense without, and that multi_column_keys cannot name."""
    needed = filter(_NEEDED_LISTS.__contains__, cells.names)
    return [name for name in needed if isinstance(cell := cells.get(name), list | dict) and is_filled(cell)]


def _text_columns(cells: Cells) -> list[str]:
    return [
        name
        for name, cell in cells.values.items()
        if isinstance(cell, str) and is_filled(cell) and plain(name) in cells.names
        if plain(name) in ANSWER_NAMES or not (isinstance(cell, Number) or _METADATA.fullmatch(plain(name)))
        if _NOT_WANTED.isdisjoint(name_words(name))
    ]
