"""The `data:` keys that turn a row into tokens and a mask."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TokenOptions:
    """How text becomes tokens, the numbers that a model reads."""

    tokenizer: str | None = None
    """neox, world, bytes, or a Hugging Face name, folder or tokenizer.json. It must be the one that the model was
    trained with. With null, the size of the model's vocabulary decides, and without a model it is neox."""

    add_end_token: bool = True
    """End each document with the tokenizer's end token, so that the model learns when to stop.
    With false, rechunking joins documents with nothing between them."""

    world_add_endoftext_token: bool = True
    """With the world tokenizer, read <|endoftext|> in your text as the end token rather than as ordinary text."""


@dataclass(frozen=True, kw_only=True)
class FormatOptions:
    """Which parts of a JSON or CSV row are trained."""

    custom_text_key: str | None = None
    """Train on this column, such as code or body, and leave the others out.
    With null, a row needs either the columns prompt and completion or the column text."""

    disable_prompt_completion_mask: bool = False
    """Teach the model to write the prompts too. By default it reads the prompt and learns only the completion."""
