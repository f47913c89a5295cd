"""RWKV's vocabulary format: each line holds an id, the token as a Python literal, and its length in bytes."""

import ast
import io
import json
import re
import warnings
from pathlib import Path

from infctx.errors import UserError

MOST_IDS = 1 << 23
"""What a slot of the trie has room for."""

_LINE = re.compile(r"""\s*(\d{1,9})\s+(b?(?:'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*"))\s+(\d{1,9})\s*""")
_FORM = "Each line holds an id, the token in quotes, and its length in bytes, as in: 65530 '<|tool|>' 8"


def is_world_file(file: Path) -> bool:
    """Whether the file starts with an id, as no tokenizer.json does."""
    try:
        with file.open("rb") as stream:
            start = stream.read(256)
    except OSError:
        return False
    return re.match(r"\s*\d+\s", start.decode(json.detect_encoding(start), "replace")) is not None


def read_world_file(file: Path) -> dict[int, bytes]:
    """The bytes of each id. Only string literals are read, so nothing in the file runs."""
    try:
        content = file.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"The vocabulary {file} cannot be read: {error}. Save it as UTF-8.") from error
    pieces: dict[int, bytes] = {}
    with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape, and keeps the backslash.
        # splitlines would also split at characters that a token may hold.
        for number, line in enumerate(io.StringIO(text, newline=None), 1):
            if line := line.lstrip("\ufeff").strip():  # Files that were joined have a BOM further down.
                try:
                    token, piece = _entry(line)
                    if token in pieces:
                        raise ValueError(f"an earlier line has the id {token}. Give it an id that is free.")
                except ValueError as error:
                    raise UserError(f"The vocabulary {file} has {line[:80]!a} on line {number}: {error}") from error
                pieces[token] = piece
    _check_coverage(pieces, file)
    return pieces


def _entry(line: str) -> tuple[int, bytes]:
    """Raises ValueError, with the rest of a sentence about the line."""
    if not (parts := _LINE.fullmatch(line)):
        raise ValueError(f"that is no entry.\n{_FORM}")
    token, literal, length = int(parts[1]), parts[2], int(parts[3])
    try:
        # Few literals have an escape, and parsing them all takes much longer.
        value = ast.literal_eval(literal) if "\\" in literal else literal.removeprefix("b")[1:-1]
        piece = value if isinstance(value, bytes) else value.encode()
    except (SyntaxError, ValueError) as error:
        raise ValueError("the token is no valid Python string. Write a backslash as \\\\.") from error
    if not piece:
        raise ValueError("the token is empty. Remove the line.")
    if len(piece) != length:
        raise ValueError(f"the token has {len(piece)} bytes in UTF-8. End the line with {len(piece)}, not {length}.")
    if token >= MOST_IDS:
        raise ValueError(f"ids must be below {MOST_IDS}.")
    if token == 0 and piece.decode(errors="ignore").encode() != piece:
        raise ValueError("id 0 is the end token, and its name must be text. Start the other ids at 1.")
    return token, piece


def _check_coverage(pieces: dict[int, bytes], file: Path) -> None:
    """Each token must be reachable, and each text must have tokens."""
    ids = {piece: token for token, piece in pieces.items() if token}
    if len(ids) < len(pieces.keys() - {0}):
        token = next(token for token, piece in pieces.items() if token and ids[piece] != token)
        raise UserError(
            f"The vocabulary {file} has the token {pieces[token]!r} twice, as id {token} and as id "
            f"{ids[pieces[token]]}. Remove the line of the one that the model has not learned."
        )
    # The other bytes never occur in UTF-8.
    needed = (bytes([byte]) for byte in (*range(0xC0), *range(0xC2, 0xF5)))
    if missing := [byte for byte in needed if byte not in ids]:
        raise UserError(
            f"The vocabulary {file} lacks {len(missing)} of the single bytes, so some texts have no tokens.\n"
            f"Add a line for each, such as: {max(pieces, default=0) + 1} {missing[0]!r} 1"
        )
