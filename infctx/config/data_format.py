"""The `data:` keys that turn a row into tokens and a mask."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from infctx.config.schema import refuse
from infctx.errors import UserError, did_you_mean

DEFAULT_COLUMNS = ["instruction", "input", "output"]

_KEYS_BY_CONVERSATION_FORMAT = {
    "iopairs": ("input_key_prefix_map", "input_key_mask"),
    "sender": ("input_key_map", "sender_key", "sender_value_map", "sender_mask"),
}


@dataclass(frozen=True, kw_only=True)
class TokenOptions:
    """Tokenization."""

    tokenizer: str | None = None
    """neox, world, bytes, or a Hugging Face name, directory or tokenizer.json. It must be the one that the model was
    trained with. With null it is the one recorded in the model file. If none is recorded, and in a datapack, the
    model's vocabulary size decides; without a model it is neox. binidx says that the source is a binidx file, which
    holds tokens already."""

    autoTokenizer: dict[str, Any] | None = None
    """Settings for a Hugging Face tokenizer, under kwargs or props, such as {kwargs: {revision: v2}}. revision,
    subfolder, cache_dir, local_files_only, eos_token and add_prefix_space apply. Settings for padding and the like get
    a warning, and any other is refused."""

    add_end_token: bool = True
    """End each document with the tokenizer's end token, so that the model learns when to stop. With false, rechunking
    joins documents with nothing between them. Turn it off if your text has end tokens already."""

    world_add_endoftext_token: bool = True
    """With the world tokenizer, read <|endoftext|> in your text as the end token rather than as ordinary text. Turn it
    off if the text only mentions it, as source code may. Within a chat's turn it is always text."""

    def __post_init__(self) -> None:
        for name, settings in (self.autoTokenizer or {}).items():
            if name not in ("kwargs", "props") or not isinstance(settings, dict | None):
                raise UserError(f"data.autoTokenizer has {name!r}, but takes only the mappings kwargs and props.")


@dataclass(frozen=True, kw_only=True)
class FormatOptions:
    """Which parts of a JSON or CSV row are trained."""

    custom_text_key: str | None = None
    """Train on this column, such as code or body, and leave the others out. With null, a row needs one of the layouts
    in docs/data-formats.md, such as text, prompt and completion, instruction and output, or a chat in messages."""

    disable_prompt_completion_mask: bool = False
    """Train on the prompts too. By default the loss covers only the completion. Turn it on if the prompts hold
    knowledge worth learning; the answers then count for less."""

    alpaca_as_chat: bool = False
    """Write Alpaca rows (instruction, input, output) and question and answer rows as User and Assistant turns, and
    train only the answers. Turn it on to fine-tune a chat model. With false, Alpaca rows get the headings
    Instruction:, Input: and Output:. In preference tuning it also applies to a prompt that is plain text. Columns that
    multi_column_keys names are not affected."""

    ignore_fields: list[str] | None = None
    """Columns of a row, or fields of a turn, to treat as absent, such as [images, label]. Metadata such as ids and
    scores needs no entry. An unread field that holds a mask, turns, media or an answer stops the build until it is
    listed here."""

    row_function: str | None = None
    """A Python function that rewrites each row before it is read, as module.name: my_rows.convert is the function
    convert in my_rows.py, in the working directory. It gets the row as a dict, and returns a dict in a known layout, a
    list of them, or None to drop the row. The data is rebuilt when its source code changes."""

    def __post_init__(self) -> None:
        parts = (self.row_function or "module.name").split(".")
        if len(parts) < 2 or "py" in parts[1:] or not all(re.fullmatch(r"[\w-]+", part) for part in parts):
            refuse("data.row_function", self.row_function, "module.name, as in my_rows.convert for my_rows.py")


@dataclass(frozen=True, kw_only=True)
class MultiColumnOptions:
    """Rows whose columns are joined into one text."""

    multi_column_keys: list[str] | None = None
    """The columns to join, in order, such as [question, answer]. Empty cells are skipped, and a row needs at least two
    non-empty ones. With null they are instruction, input and output, under the headings Instruction:, Input: and
    Output:, with a blank line between them and the input not trained. [] turns joining off."""

    multi_column_prefix: list[str | None] | None = None
    """The text before each of multi_column_keys, such as a heading. It is always trained."""

    multi_column_suffix: list[str | None] | None = None
    """The text after each of multi_column_keys. It is always trained."""

    multi_column_train_mask: list[bool | int] | None = None
    """For each of multi_column_keys: true if the model learns to write that column, false if it only reads it.
    With null, every column that you name is trained."""

    multi_column_separator: str = ""
    """The text between two of multi_column_keys. It is always trained.
    When it is empty and multi_column_keys is null, a blank line is used."""

    def __post_init__(self) -> None:
        keys = DEFAULT_COLUMNS if self.multi_column_keys is None else self.multi_column_keys
        for name in ("multi_column_prefix", "multi_column_suffix", "multi_column_train_mask"):
            entries = getattr(self, name)
            # An empty mask could mean all or nothing, whereas an empty list of texts can only mean none.
            if keys and entries is not None and len(entries) != len(keys) and (entries or name.endswith("mask")):
                raise UserError(
                    f"data.{name} is {entries!r}, with {len(entries)} entries, but there are {len(keys)} "
                    f"columns to join: {keys!r} (data.multi_column_keys). Give one entry for each, in that order."
                )
        _check_flags("multi_column_train_mask", mask := self.multi_column_train_mask or [])
        if keys and mask and not any(mask):
            refuse("data.multi_column_train_mask", mask, "true for some column, or no column would be trained")


@dataclass(frozen=True, kw_only=True)
class ConversationOptions:
    """Conversations in a layout of your own. OpenAI and ShareGPT chats need none of these keys."""

    conversation_format: str | None = None
    """iopairs if each turn holds both sides, as in {input: Hi, output: Hello}; sender if each turn names its
    speaker, as in {from: human, value: Hi}. Leave it null for OpenAI and ShareGPT chats, which are recognized."""

    conversation_key: str | None = None
    """The column that holds the list of turns. With null, it is conversation, conversations or messages."""

    conversation_end_of_conversation: str = ""
    """Text to add after the last turn. It is always trained."""

    conversation_input_key_prefix_map: dict[str, str | None] | None = None
    """For iopairs: the text before each field of a turn, as in {input: "User: "}. It is always trained. A field that is
    not listed is included without a prefix."""

    conversation_input_key_mask: dict[str, bool | int] | None = None
    """For iopairs: true for each field that the model learns to write, false for each that it only reads, as in
    {input: false, output: true}. A field that is not listed is trained, with a warning; one that looks like a
    question or an id is an error."""

    conversation_input_key_map: dict[str, str | None] | None = None
    """For sender: the fields of a turn to include, each with the text before it, as in {value: "{sender}: "}.
    That text is always trained."""

    conversation_sender_key: str | None = None
    """For sender: the field of a turn that names its speaker, such as from or role."""

    conversation_sender_value_map: dict[str, str | None] | None = None
    """For sender: what {sender} becomes for each speaker, as in {human: User, gpt: Assistant}.
    A speaker that is not listed gets no text before its turn. With null, {sender} is the name in the data."""

    conversation_sender_mask: dict[str, bool | int] | None = None
    """For sender: true for each speaker whose turns the model learns to write, false for each whose turns it only
    reads, as in {human: false, gpt: true}. A speaker that is not listed is trained, with a warning; leaving out a
    user, system or tool speaker is an error."""

    conversation_sender_suffix: dict[str, str | None] | None = None
    """The text after a turn, by speaker for sender and by field for iopairs. It is always trained."""

    def __post_init__(self) -> None:
        for name in ("conversation_input_key_mask", "conversation_sender_mask"):
            _check_flags(name, (getattr(self, name) or {}).values())
        given = [key.name for key in fields(ConversationOptions) if getattr(self, key.name)]
        layout = self.conversation_format
        if given and not layout:
            raise UserError(
                f"data.{given[0]} needs data.conversation_format. Set that to iopairs or sender, or remove the "
                "conversation keys: OpenAI and ShareGPT chats need none, and data.chat_key names their column."
            )
        if layout and layout not in _KEYS_BY_CONVERSATION_FORMAT:
            hint = did_you_mean(layout, _KEYS_BY_CONVERSATION_FORMAT)
            raise UserError(f"data.conversation_format is {layout!r}; it must be iopairs, sender or null.{hint}")
        if layout == "sender" and not (self.conversation_sender_key and self.conversation_input_key_map):
            raise UserError(
                "data.conversation_format: sender needs data.conversation_sender_key, such as from, and "
                'data.conversation_input_key_map, such as {value: "{sender}: "}.'
            )
        # A mask that belongs to the other format would leave the text that it names trained.
        own, other = ("sender_mask", "input_key_mask") if layout == "sender" else ("input_key_mask", "sender_mask")
        if f"conversation_{other}" in given and f"conversation_{own}" not in given:
            raise UserError(f"data.conversation_{other} masks nothing in {layout} rows. Use data.conversation_{own}.")

    @property
    def ignored_conversation_keys(self) -> list[str]:
        """The keys that are set but belong to the other format."""
        others = (keys for name, keys in _KEYS_BY_CONVERSATION_FORMAT.items() if name != self.conversation_format)
        return [f"conversation_{key}" for keys in others for key in keys if getattr(self, f"conversation_{key}")]


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """How OpenAI and ShareGPT chats are written out. Only the assistant's turns are trained."""

    chat_key: str | None = None
    """The column that holds a chat: a list of turns, each with role and content, or with from and value.
    With null, it is messages, conversations or conversation."""

    chat_system_prefix: str = "System: "
    """The label before a system turn, which holds standing instructions for the model."""

    chat_user_prefix: str = "User: "
    """The label before a user's turn. The default labels are those that RWKV's chat models know."""

    chat_assistant_prefix: str = "Assistant: "
    """The label before an assistant's turn. A space at its end counts as the start of the answer,
    so prompt the trained model without that space."""

    chat_tool_prefix: str = "User: Function output:\n"
    """The text before the result of a tool or function call. In the default, User: follows chat_user_prefix."""

    chat_tools_prefix: str = "Tools:\n"
    """The text before the list of tools, which ends the system turn. The defaults for tools are RWKV-7 G1's."""

    chat_tools_suffix: str = "\nReturn only a JSON function call."
    """The text after the list of tools."""

    chat_call_prefix: str = "```json\n"
    """The text before each tool call, which is a JSON object with name and arguments, such as <tool_call>."""

    chat_call_suffix: str = "\n```"
    """The text after each tool call."""

    chat_compact_tools: bool = True
    """Write tools and calls as JSON without spaces, with one tool on each line. With false, a space follows each comma
    and colon, and the tools are on one line."""

    chat_suffix: str = ""
    """Text that closes every turn, the last one too, such as <|im_end|>. After an answer it is trained."""

    chat_separator: str = "\n\n"
    """The text between two turns. After an answer it is trained, and so is the next turn's label, so that the model
    learns where to stop."""

    chat_role_map: dict[str, str] | None = None
    """Additional speaker names, each mapped to system, user, assistant or tool, as in {customer: user, agent:
    assistant}. The usual names, such as human, gpt and function, are known already."""

    chat_clean_prompts: bool = True
    """Remove blank lines and leading and trailing spaces from all turns but the assistant's, as RWKV's chat programs
    do. With false, all turns stay as typed."""

    def __post_init__(self) -> None:
        for speaker, role in (self.chat_role_map or {}).items():
            if role not in ("system", "user", "assistant", "tool"):
                refuse(f"In data.chat_role_map, {speaker!r}", role, "system, user, assistant or tool")


def _check_flags(key: str, flags: Iterable[object]) -> None:
    for flag in flags:
        if flag not in (True, False):
            raise UserError(f"data.{key} holds {flag!r}. Write true for text that is trained, and false for the rest.")
