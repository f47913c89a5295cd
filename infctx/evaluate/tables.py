"""The results as text for a terminal."""

from collections.abc import Sequence

from infctx.console import counted
from infctx.evaluate.loss import LossResult
from infctx.evaluate.passkey import PasskeyCell
from infctx.evaluate.positions import ENOUGH_DOCUMENTS, ENOUGH_TOKENS, PositionBin

THIN = f"fewer than {ENOUGH_DOCUMENTS} documents or {ENOUGH_TOKENS} tokens"


def loss_table(result: LossResult) -> str:
    bits = "unknown" if result.bits_per_byte is None else f"{result.bits_per_byte:.4f}"
    text = "" if result.bytes is None else f" ({counted(result.bytes, 'byte')} of text)"
    return (
        f"Loss           {result.loss:.4f}\n"
        f"Perplexity     {'too large to show' if result.perplexity is None else f'{result.perplexity:,.2f}'}\n"
        f"Bits per byte  {bits}\n"
        f"Scored         {counted(result.tokens, 'token')}{text} in {counted(result.documents, 'document')}"
    )


def position_table(bins: Sequence[PositionBin]) -> str:
    rows = [
        [
            f"{one.first:,}" if one.first == one.last else f"{one.first:,} - {one.last:,}",
            f"{one.loss:.4f}",
            "" if one.standard_error is None else f"{one.standard_error:.4f}",
            f"{one.tokens:,}",
            f"{one.documents:,}",
            "*" if one.is_thin else "",
        ]
        for one in bins
    ]
    table = _aligned([["Position", "Loss", "Std. error", "Tokens", "Documents", ""], *rows])
    return f"{table}\n* Rests on {THIN}." if any(one.is_thin for one in bins) else table


def passkey_table(cells: Sequence[PasskeyCell]) -> str:
    depths, lengths = sorted({cell.depth for cell in cells}), sorted({cell.length for cell in cells})
    rows = [["Tokens", *(f"depth {depth}%" for depth in depths), "all depths", "key's probability"]]
    for length in lengths:
        own = [cell for cell in cells if cell.length == length]
        probability = sum(cell.key_probability for cell in own) / len(own)
        found = (f"{cell.found}/{cell.trials}" for cell in own)
        rows.append([f"{length:,}", *found, f"{share_found(own):.0%}", f"{probability:.3g}"])
    found_in_all, trials = sum(cell.found for cell in cells), sum(cell.trials for cell in cells)
    return f"{_aligned(rows)}\nFound {found_in_all:,} of {counted(trials, 'key')}. At depth 0% a key is furthest away."


def share_found(cells: Sequence[PasskeyCell]) -> float:
    return sum(cell.found for cell in cells) / sum(cell.trials for cell in cells)


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)).rstrip() for row in rows)
