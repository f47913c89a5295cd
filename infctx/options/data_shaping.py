"""The `data:` keys that make samples of the documents."""

from dataclasses import dataclass

from infctx.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ShapingOptions:
    """The length of the samples."""

    min_token_size: int = -1
    """Drop rows with fewer tokens than this, counting the end token; -1 sets no limit.
    With source: text the limit applies to the chunks, otherwise to the rows before any rechunking."""

    max_token_size: int = -1
    """Drop rows with more tokens than this; -1 sets no limit. It is applied like min_token_size.
    A row that is too long is left out whole, never shortened."""

    text_rechunk_size: int = 2048
    """Rechunking joins all documents and cuts them into samples of this many tokens; the last may be shorter.
    It sets how far back the model learns to look, and may exceed model.ctx_len. 0 keeps each document whole."""

    text_rechunk_auto: bool = True
    """Rechunk when the source is text."""

    text_rechunk_force: bool = False
    """Rechunk whatever the source is. A cut may then fall between a prompt and its completion."""

    def __post_init__(self) -> None:
        if 0 < self.max_token_size < self.min_token_size:
            raise UserError(
                f"data.min_token_size ({self.min_token_size}) is above data.max_token_size ({self.max_token_size}), "
                "so no row could be kept. Change one of them; -1 sets no limit."
            )
        if self.text_rechunk_size == 1:
            raise UserError(
                "data.text_rechunk_size is 1, but a sample needs one token to read and one to predict. "
                "Use a size such as 2048, or 0 to keep each document whole."
            )


@dataclass(frozen=True, kw_only=True)
class SplitOptions:
    """The rows held out for validation, and the order of the rest."""

    test_split: int | float = 0.01
    """How many rows to keep out of training, to measure the model on text that it has not seen: a fraction such as
    0.01 (rounded up) or a whole number of rows. At least one row is always held out."""

    test_split_shuffle: bool = False
    """Shuffle the rows once, the same way every time, before the test rows are taken.
    With false, the test rows are the last ones."""

    dataloader_shuffle_training: bool = True
    """Train on the rows in a new order each epoch, drawn from the seed. With false, they come in the saved order."""

    def __post_init__(self) -> None:
        if isinstance(self.test_split, bool) or not (isinstance(self.test_split, int) or -1 <= self.test_split <= 1):
            raise UserError(
                f"data.test_split is {self.test_split!r}. Give a fraction such as 0.01, "
                "or a number of rows without a decimal point, such as 100."
            )
