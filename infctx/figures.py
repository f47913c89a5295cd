"""Make and save plots without a display. Text is shown as typed, and files are written atomically."""

import logging
import os
import warnings
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from infctx.console import printable
from infctx.errors import UserError
from infctx.files import atomic_file, require_writable, writing

log = logging.getLogger(__name__)

SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
# Common fonts with Chinese, Japanese and Korean on Linux, macOS and Windows. They follow the user's `font.family`.
_FALLBACK_FONTS = (
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "Source Han Sans SC", "WenQuanYi Zen Hei", "Droid Sans Fallback"),
    *("PingFang SC", "Hiragino Sans GB", "Arial Unicode MS"),
    *("Microsoft YaHei", "Yu Gothic", "Malgun Gothic"),
)


def new_figure(figsize: tuple[float, float] = (8, 4.5), **arguments: Any) -> tuple[Figure, Any]:
    """Return a figure and its axes as `pyplot.subplots` does, with a light grid and a layout that fits the labels."""
    figure = Figure(figsize, dpi=130, layout="constrained")
    axes = figure.subplots(**arguments)
    for panel in figure.axes:
        panel.grid(color="0.9")
        panel.set_axisbelow(True)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def check_plot_path(path: str | Path) -> Path:
    """Check that a plot can be saved at `path`, without creating anything, and return it with `~` expanded."""
    path = Path(os.path.expanduser(path))
    if os.path.isdir(path):
        raise UserError(f"{str(path)!r} is a directory. Name a file for the plot, such as {str(path / 'plot.png')!r}.")
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{str(path)!r} is not a name for a plot. End it in one of {', '.join(SUFFIXES)}.")
    require_writable(path.parent, "the plot", "Choose another path.")
    return path


def save_figure(figure: Figure, path: str | Path) -> Path:
    """Save a figure in the format that the suffix names. A failure leaves the old file in place."""
    path = check_plot_path(path)
    file_format = path.suffix.lower()[1:]
    installed = font_manager.get_font_names()
    families = [*matplotlib.rcParams["font.family"], *(name for name in _FALLBACK_FONTS if name in installed)]
    # Automatic tick labels are still empty here, so those of a logarithmic axis stay formulas.
    texts = [text for text in figure.findobj(Text) if text.get_text()]
    for text in texts:
        text.set(text=printable(text.get_text()), fontfamily=families, parse_math=False, usetex=False)
    if file_format != "svg":
        _warn_of_missing_glyphs("".join(text.get_text() for text in texts), families)
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none"}):
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        with writing(path), atomic_file(path) as temporary:
            figure.savefig(temporary, format=file_format)
    return path


def _warn_of_missing_glyphs(text: str, families: list[str]) -> None:
    """Give one warning, where matplotlib would give one for each character."""
    files = [font_manager.findfont(font_manager.FontProperties(family=[name])) for name in families]
    missing = set(text) - {"\n"} - {chr(code) for file in files for code in font_manager.get_font(file).get_charmap()}
    if missing:
        log.warning(
            f"The plot's fonts lack {''.join(sorted(missing)[:8])!r}, so it shows boxes instead. "
            "Save it as .svg, which uses the viewer's fonts, or add a font to font.family in matplotlibrc."
        )
