"""Judge the fields that no layout reads. Metadata passes, and anything else is an error that suggests config lines."""

import json
import re
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from infctx.config.data import DataOptions
from infctx.data.formats.cells import ANSWER_NAMES, Cells, is_filled, leaves, name_words, names_an_answer, parsed, plain
from infctx.data.formats.chat import REASONING_FIELDS, SPEAKERS_BY_ROLE, SYSTEM_COLUMNS, holds_turns
from infctx.data.formats.columns import is_reasoning_setting
from infctx.data.formats.flags import WEIGHTS, as_flag, ignoring
from infctx.data.formats.layouts import QUESTIONS
from infctx.data.sources.row import Number
from infctx.errors import UserError, did_you_mean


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
_ANSWERS = _words(
    "answer answers response responses reply replies output outputs completion completions target targets "
    "solution solutions chosen generations"
)
_TURNS = _words("history messages conversation conversations dialog dialogue dialogues chat turns")
_MEDIA = _words("image images img imgs picture pictures photo photos audio audios speech video videos")
_LOCATIONS = _words("url urls uri path paths file files filename name data bytes base64 list")
_INPUTS = _words("context contexts passage passages document documents choices options tools functions")
_INPUTS |= {*SYSTEM_COLUMNS, *REASONING_FIELDS, "chain_of_thought", "cot", "complex_cot", "thought", "thoughts"}
_INPUTS |= {"chat_template_kwargs"}  # TRL's place for a row's instructions and tools.
_QUESTIONS = _words("instruction input question")
_CALLS = _words("tool_calls function_call function_calls tool_call tool_results tool_responses")
_MASKS = _words("mask masks masked")
_TRAINING = _words("loss train training trained trainable untrained learn supervise supervised")
_NEGATIONS = _words("no not dont non skip ignore exclude excluded drop without untrained")
_GOOD = _words("correct good desirable accepted chosen preferred")
_BAD = _words("incorrect bad wrong undesirable rejected")
# A name that starts with one of these describes a thing rather than holds it.
_ABOUT = _words("has is num n id type lang language source score docker container")
_SPEAKERS = frozenset(speaker for speakers in SPEAKERS_BY_ROLE.values() for speaker in speakers)
# Beside a word for training or masking, these choose a part of the row.
_PARTS = _words("turns only start indices")

_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?")
_ID = re.compile(r"(?=.{0,80}(\d|_|/|\.\w))[\w./:-]{1,200}", re.ASCII)
_DATA_URL = ("data:image/", "data:audio/", "data:video/")
_NOT_PLAIN = ("[", "{", "data:")
_LONGEST_LABEL = 40

NOT_WANTED = frozenset(("rejected", "non", "negative", "bad", "wrong", "incorrect"))
"""Words that mark an answer that is there to be left out."""
_METADATA = re.compile(r"(.*[_ ])?(id|uuid|idx|index|url|source|date|timestamp|category|language|lang|license|split)")
_PROMPT_COLUMNS = ("text", "system", "instruction", "context", "passage", "input", "question", "prompt")
_NEEDED_LISTS = ("choices", "options", "context", "contexts", "passages", "documents", "answers", "tools")
_FUNCTION = "convert the rows in Python with data.row_function (see docs/data-formats.md)"


class RowKind(NamedTuple):
    has_answer: bool
    """Whether the row has a prompt and an answer, and is not plain text."""
    is_chat: bool
    is_tokenized: bool
    """Whether the row came as ids. Text beside them is their source, so only an unread mask is an error."""
    columns_named: bool
    """Whether the config chose which columns to read, so that the others never stop the build."""
    turns_named: bool
    """Whether the config chose which fields of the turns to read."""


class UnreadFields:
    def __init__(self) -> None:
        self._seen: set[tuple[str, str]] = set()

    def check(self, row: Cells, kind: RowKind) -> list[str]:
        """Return the filled, unread fields that no earlier row had, by name. Raise if any bears on training."""
        labels = []
        for cells in (row, *row.nested):
            if not cells.has_unread:
                continue
            problems: dict[str, Kind] = {}
            is_judged = not (kind.columns_named if cells is row else kind.turns_named)
            for spelling, value in cells.values.items():
                name, _, suspected = _suspicions(spelling)
                if name in cells.read and name in cells.names:
                    continue
                if (cells.noun, spelling) not in self._seen and is_filled(value):
                    self._seen.add((cells.noun, spelling))
                    labels.append(spelling if cells is row else f"{spelling} (in {cells.noun}s)")
                is_metadata = not suspected and isinstance(value, str) and not value.startswith(_NOT_PLAIN)
                if is_metadata or not is_judged or name in cells.ignored or not is_filled(value):
                    continue
                held = _kind(spelling, value, kind.has_answer, kind.is_chat)
                if kind.is_tokenized:
                    held = Kind.FLAG if _masks_tokens(name, value, held) else None
                if held and (held in (Kind.FLAG, Kind.MEDIA) or not _repeats(value, row)):
                    problems[spelling] = held
            if problems:
                raise _error(cells, problems, kind.has_answer)
        return labels


@lru_cache(maxsize=1024)
def _suspicions(spelling: str) -> tuple[str, tuple[str, ...], frozenset[Kind]]:
    """Return a name in plain form, its words, and what a field of that name may hold."""
    name, words = plain(spelling), name_words(spelling)
    while len(words) > 1 and (words[-1].isdigit() or len(words[-1]) == 1 or words[-1] == "text"):
        del words[-1]  # As in response_a, image_1 and answer_text.
    last = words[-1] if words else ""
    is_flag = name in (*WEIGHTS, "weights", "loss_weights", "labels", "kto_tag") or last in _GOOD | _BAD
    suspected = {
        Kind.FLAG: is_flag or not (_MASKS | _TRAINING).isdisjoint(words),
        Kind.TURNS: last in _TURNS,
        Kind.MEDIA: last in _MEDIA or (last in _LOCATIONS and len(words) > 1 and words[-2] in _MEDIA),
        Kind.ANSWER: last in _ANSWERS or name in _CALLS or name == "summary",
        Kind.INPUT: name in _INPUTS or name in _QUESTIONS,
    }
    return name, tuple(words), frozenset(kind for kind, holds in suspected.items() if holds)


def _kind(spelling: str, cell: object, has_answer: bool, is_chat: bool) -> Kind | None:
    name, words, suspected = _suspicions(spelling)
    value = parsed(cell)
    if not suspected and not isinstance(value, list | dict):
        return Kind.MEDIA if isinstance(value, str) and value.startswith(_DATA_URL) else None
    if Kind.FLAG in suspected and _marks_untrained(name, words, value, has_answer):
        return Kind.FLAG
    if not NOT_WANTED.isdisjoint(words) or "original" in words:
        return None
    if has_answer and isinstance(value, dict) and _holds_a_flag(value, is_chat):
        return Kind.FLAG
    if isinstance(first := value[0] if isinstance(value, list) and value else value, dict):
        if _is_turn(first):
            return Kind.TURNS
        if first.keys() == {"bytes", "path"} or ("bytes" in first and Kind.MEDIA in suspected):
            return Kind.MEDIA
    if not suspected or words[0] in _ABOUT:
        return None
    has_text = any(not _is_scalar(text) for text in leaves(value))
    # A web page's text stands without the link to its image.
    is_link = not has_answer and len(words) > 1 and all(str(text).startswith("http") for text in leaves(value))
    if Kind.MEDIA in suspected and has_text and not is_link:
        return Kind.MEDIA
    if Kind.TURNS in suspected and has_text and (isinstance(value, list) or (has_answer and not _is_id(value))):
        return Kind.TURNS
    if Kind.ANSWER in suspected and _is_answer(name, words, value, has_answer, has_text):
        return Kind.ANSWER
    if Kind.INPUT in suspected and has_answer and has_text:
        # Beside a chat, a question or an input is what its first turn was made from.
        is_origin = name in _QUESTIONS and (_is_label(value) or (is_chat and name != "instruction"))
        is_setting = isinstance(value, str) and is_reasoning_setting(value)
        return None if is_origin or is_setting or _is_id(value) else Kind.INPUT
    return None


def _holds_a_flag(fields: dict[str, object], is_chat: bool) -> bool:
    """Look into an object such as `metadata`, where some tools keep their masks."""
    return any(_kind(name, value, True, is_chat) is Kind.FLAG for name, value in fields.items() if is_filled(value))


def _masks_tokens(name: str, value: object, held: Kind | None) -> bool:
    if name == "special_tokens_mask":  # A tokenizer's note, in which 0 marks the ordinary tokens.
        return False
    return held is Kind.FLAG or (isinstance(value, list) and "-100" in value)


def _is_turn(item: dict[str, object]) -> bool:
    """Recognize a chat turn. An author and a text are not enough, since citations and comments have those too."""
    speakers = (item[field] for field in ("role", "from", "speaker", "author", "sender") if field in item)
    is_usual = ("role" in item and "content" in item) or ("from" in item and "value" in item)
    return is_usual or (any(plain(speaker) in _SPEAKERS for speaker in speakers) and holds_turns(item))


def _is_answer(name: str, words: tuple[str, ...], value: object, has_answer: bool, has_text: bool) -> bool:
    if name == "summary":  # Beside an answer, it describes the row.
        return has_text and not has_answer
    if words[-1] in ("target", "targets"):  # A number or a word is a class.
        return has_text and not all(_is_label(text) for text in leaves(value))
    return has_text or (len(words) == 1 and not words[0].endswith("s") and words[0] != "chosen")


def _marks_untrained(name: str, words: tuple[str, ...], value: object, has_answer: bool) -> bool:
    items = value if isinstance(value, list) else [value]
    if words[-1] in _GOOD | _BAD or name == "labels":  # Beside plain text, these are classes.
        numbers = words[0] == "is"
        return has_answer and len(words) <= 2 and any(as_flag(x, numbers=numbers) == (words[-1] in _BAD) for x in items)
    if name in ("weight", "weights", "sample_weight") and not has_answer and not isinstance(value, list):
        return False
    if any(isinstance(item, list | dict) for item in items):  # Ranges of text, perhaps.
        return words[0] in _MASKS | _TRAINING or words[-1] in _MASKS | {"weights"}
    if name in (*WEIGHTS, "weights", "loss_weights", "kto_tag"):
        return any(_is_scalar(item) and as_flag(item) is not True for item in items)
    if name in ("mask", "masks"):  # Either value may be the one that hides.
        return any(_is_scalar(item) for item in items)
    if words[-1] in ("mask", "masks") or (not _MASKS.isdisjoint(words) and isinstance(value, list)):
        return any(_is_scalar(item) and as_flag(item) is not True for item in items)
    if not _PARTS.isdisjoint(words) and words[0] not in _ABOUT:  # As in train_turns: [3], or loss_start: 12.
        return any(_is_scalar(item) and as_flag(item) is not False for item in items)
    hides = not _NEGATIONS.isdisjoint(words) or words[0] in _MASKS or words[-1] == "masked"
    # In train_index or val_loss, a 0 is no flag.
    numbers = words[-1] in (_TRAINING | _MASKS) - {"loss"} or not {"is", "should", "on", "in", "for"}.isdisjoint(words)
    return words[0] != "in" and any(as_flag(item, numbers=numbers) == hides for item in items)


def _is_scalar(value: object) -> bool:
    """Return whether it is a number or a boolean, which a CSV file holds as text."""
    return not isinstance(value, str) or bool(_NUMBER.fullmatch(value)) or as_flag(value) is not None


def _is_label(value: object) -> bool:
    return isinstance(value, str) and len(value) <= _LONGEST_LABEL and len(value.split()) == 1


def _is_id(value: object) -> bool:
    return isinstance(value, str) and bool(_ID.fullmatch(value))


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
    if len(text) > _LONGEST_LABEL:
        return text in whole
    start = whole.find(text)
    while start >= 0:
        neighbors = whole[max(start - 1, 0) : start] + whole[start + len(text) : start + len(text) + 1]
        if not text.isascii() or not any(each.isascii() and each.isalnum() for each in neighbors):
            return True
        start = whole.find(text, start + 1)
    return False


def _error(cells: Cells, problems: dict[str, Kind], has_answer: bool) -> UserError:
    noun = "field" if cells.place else "column"
    facts = ", and ".join(f"the {noun} {name!r} holds {kind.value}" for name, kind in problems.items())
    found = f"{facts}, but the row's layout does not read {'it' if len(problems) == 1 else 'them'}."
    (name, kind), ignore = next(iter(problems.items())), ignoring(cells, *map(plain, problems))
    if kind is Kind.ANSWER and not has_answer and (advice := columns_advice(cells, answer=name)):
        return cells.error(f"{found}\n{advice}\nOr, to train the text alone, set data.{ignore}.")
    if kind is Kind.TURNS and not cells.place and holds_turns(cells.values[name]) and not has_answer:
        other = f"To train these turns instead, set data.chat_key: {json.dumps(name, ensure_ascii=False)}."
    else:
        other = "To use it, or to drop such rows, convert the rows with data.row_function."
    return cells.error(f"{found}\n{other} To train without it, add this under data:\n  {ignore}")


def no_layout(cells: Cells, options: DataOptions) -> UserError:
    columns, texts = list(cells.values), _text_columns(cells)
    chats = [name for name in columns if holds_turns(cells.values[name])]
    named = ("custom_text_key", "conversation_key", "chat_key", "multi_column_keys", "ignore_fields", "row_function")
    wanted = "".join(f" data.{key} is {value!r}." for key in named if (value := getattr(options, key)))
    if options.custom_text_key:
        wanted += did_you_mean(options.custom_text_key, columns)
    if len(columns) == 1 and any(separator in columns[0] for separator in ";\t|"):
        delimiter = json.dumps(max(";\t|", key=columns[0].count))
        remedy = f"For a CSV file with another separator, set data.source_dataset_params: {{delimiter: {delimiter}}}."
    elif chats and not options.custom_text_key:
        key = "conversation_key" if options.conversation_format else "chat_key"
        remedy = f"To train on the chat in {chats[0]!r}, add this under data:\n  {key}: {_quoted(chats[0])}"
    elif not options.custom_text_key and (lists := _needed_lists(cells)):
        remedy = f"No key can lay out a list or an object such as {lists[0]!r}, so {_FUNCTION}."
    elif not options.custom_text_key and (advice := columns_advice(cells)):
        if cells.first(("prompt", *QUESTIONS)) and cells.first(("output", "response", "answer")):
            advice += (
                "\nFor a chat model, set data.alpaca_as_chat: true instead, which writes User and Assistant turns."
            )
        remedy = f"{advice}\nOr name a single column to train on in data.custom_text_key, or {_FUNCTION}."
    elif len(texts) == 1 and plain(texts[0]) in ("prompt", *QUESTIONS) and not options.custom_text_key:
        remedy = (
            f"No column holds an answer to {texts[0]!r}. Add one, leave this row or file out, or {_FUNCTION}.\n"
            f"To train on the questions alone, in every row, set data.custom_text_key: {_quoted(texts[0])}."
        )
    elif texts:
        longest = max(texts, key=lambda name: len(cells.values[name]))
        remedy = (
            f"To train on {longest!r}, add this under data:\n  custom_text_key: {_quoted(longest)}\nOr {_FUNCTION}."
        )
    else:
        remedy = f"No column holds plain text, so {_FUNCTION}."
    return cells.error(
        f"the row has the columns {columns}, but needs text, or prompt and completion, or instruction and output, "
        f"or a chat in messages or conversations.{wanted}\n{remedy}"
    )


def columns_advice(cells: Cells, answer: str | None = None) -> str | None:
    """Return the keys that train one text column after all others, or None if the row has no two such columns."""
    texts = _text_columns(cells)
    answers = [name for name in texts if plain(name) in ANSWER_NAMES] or [*filter(names_an_answer, texts)]
    answer = answer or next(iter(answers or texts[-1:]), None)
    if answer not in texts or _needed_lists(cells):
        return None
    others = [name for name in texts if name != answer and name not in answers]
    # A column after the answer is more often a note on it than its question.
    inputs = [
        name for name in others if texts.index(name) < texts.index(answer) or plain(name) in _PROMPT_COLUMNS
    ] or others
    inputs = inputs or [
        name for name, cell in cells.values.items() if plain(name) == "source" and isinstance(cell, str)
    ]
    if not inputs:
        return None
    keys = [*inputs, answer]
    prefixes = [f"{str(key).strip().capitalize()}:\n" for key in keys]
    return (
        f"To train the model to write {answer!r}, add this under data:\n"
        f"  multi_column_keys: {_quoted(keys)}\n"
        f"  multi_column_prefix: {_quoted(prefixes)}\n"
        f"  multi_column_train_mask: {_quoted([key == answer for key in keys])}\n"
        '  multi_column_separator: "\\n\\n"'
    )


def _needed_lists(cells: Cells) -> list[str]:
    """Return the columns that a row would make no sense without, and that multi_column_keys cannot name."""
    needed = (name for name in cells.names if name in (*_NEEDED_LISTS, *ANSWER_NAMES))
    return [name for name in needed if isinstance(cell := cells.get(name), list | dict) and is_filled(cell)]


def _text_columns(cells: Cells) -> list[str]:
    return [
        name
        for name, cell in cells.values.items()
        if isinstance(cell, str) and is_filled(cell) and plain(name) in cells.names
        if plain(name) in ANSWER_NAMES or not (isinstance(cell, Number) or _METADATA.fullmatch(plain(name)))
        if NOT_WANTED.isdisjoint(name_words(name))
    ]


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
