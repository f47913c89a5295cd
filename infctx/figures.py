"""Pictures that need no display, show any text as it was typed, and are written whole or not at all."""

import io
import logging
import os
import re
import secrets
import unicodedata
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.legend import Legend
from matplotlib.text import Text

from infctx.errors import UserError

log = logging.getLogger(__name__)

SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_DOTS_PER_INCH = 130
_UNLABELLED = re.compile(r"(_(child|container)\d+|_nolegend_)?")
_LOGARITHMIC_TICK = re.compile(r"\$\\mathdefault\{.*\}\$")


def new_figure(**arguments: Any) -> tuple[Figure, Any]:
    """The figure and axes that `pyplot.subplots` would give, with a light grid and a layout that fits the labels."""
    own = {"figsize": (8, 4.5), "layout": "constrained", "dpi": _DOTS_PER_INCH}
    figure = Figure(**{key: arguments.pop(key, default) for key, default in own.items()})
    axes = figure.subplots(subplot_kw={"axes_class": _Axes, **arguments.pop("subplot_kw", {})}, **arguments)
    for panel in figure.axes:
        panel.grid(color="0.9")
        panel.set_axisbelow(True)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def add_legend(owner: Figure | Axes, artists: Sequence[Any], **placement: Any) -> Legend:
    """With every artist's label, of which matplotlib would drop those that start with an underscore."""
    legend = owner.legend(artists, ["label"] * len(artists), **placement)
    for text, artist in zip(legend.get_texts(), artists, strict=True):
        text.set_text(artist.get_label())
    return legend


class _Axes(Axes):
    def legend(self, *args: Any, **kwargs: Any) -> Legend:
        if args or "handles" in kwargs or "labels" in kwargs:
            return super().legend(*args, **kwargs)
        drawn: list[Artist | Any] = [*self.lines, *self.patches, *self.collections, *self.containers]
        return add_legend(
            self, [one for one in drawn if not _UNLABELLED.fullmatch(str(one.get_label() or ""))], **kwargs
        )


def check_picture_path(path: str | Path) -> Path:
    """For use before long work. It creates nothing, and returns the path with `~` expanded."""
    path = Path(os.path.expanduser(path))
    if os.path.isdir(path):
        raise UserError(f"{str(path)!r} is a folder. Name a file for the picture, such as {str(path / 'plot.png')!r}.")
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{str(path)!r} is no name for a picture. End it in one of {', '.join(SUFFIXES)}.")
    nearest = next(folder for folder in path.absolute().parents if os.path.lexists(folder))
    if not os.path.isdir(nearest):
        raise _unwritable(path, f"{str(nearest)!r} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise _unwritable(path, f"{str(nearest)!r} is read-only")
    return path


def save_figure(figure: Figure, path: str | Path) -> Path:
    """In the format that the suffix names. A failure leaves what was there before."""
    path = check_picture_path(path)
    kind, picture = path.suffix.lower()[1:], io.BytesIO()
    missing = _show_text_as_typed(figure)
    if missing and kind != "svg":
        log.warning(
            f"No installed font has {''.join(sorted(missing)[:8])!r}, so the picture shows boxes instead. "
            "Save it as .svg, which uses the viewer's fonts."
        )
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none"}):
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure.savefig(picture, format=kind)
    staged = path.with_name(f".picture.{secrets.token_hex(4)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        staged.write_bytes(picture.getvalue())
        staged.replace(path)
    except OSError as error:
        raise _unwritable(path, str(error.strerror)) from error
    finally:
        with suppress(OSError):
            staged.unlink()
    return path


def on_one_line(text: str) -> str:
    """With control characters, and the bytes of a file name that is not UTF-8, written as escapes."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in ("Cc", "Cs", "Cn") else character
        for character in text
    )


def _show_text_as_typed(figure: Figure) -> set[str]:
    """Returns the characters that no font has."""
    texts = [text for text in figure.findobj(Text) if text.get_text()]
    texts = [text for text in texts if not _LOGARITHMIC_TICK.fullmatch(text.get_text())]
    for text in texts:
        text.set(text="\n".join(map(on_one_line, text.get_text().split("\n"))), parse_math=False, usetex=False)
    families, missing = _fonts_for({character for text in texts for character in text.get_text()} - {"\n"})
    for text in texts:
        text.set_fontfamily([*text.get_fontfamily(), *families])
    return missing


def _fonts_for(characters: set[str]) -> tuple[list[str], set[str]]:
    """The installed families that supply what the default font lacks, and what is lacking even then."""

    def lacking(font_file: str, wanted: set[str]) -> set[str]:
        font = FT2Font(font_file)
        return {character for character in wanted if not font.get_char_index(ord(character))}

    families, missing = [], lacking(font_manager.findfont(font_manager.FontProperties()), characters)
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: ("Sans" not in font.name, font.name)):
        # Last Resort has a box for every character.
        if missing and font.style == "normal" and font.weight == 400 and not font.name.startswith("Last Resort"):
            with suppress(OSError, RuntimeError):  # The list is cached, and may name a font that has gone.
                if (rest := lacking(font.fname, missing)) != missing:
                    families.append(font.name)
                    missing = rest
    return families, missing


def _unwritable(path: Path, cause: str) -> UserError:
    return UserError(f"Cannot write the picture {str(path)!r}: {cause}. Choose another path.")
