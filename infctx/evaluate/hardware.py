"""The arguments that every kind of evaluation shares. They change its speed and memory, and only the rounding."""

from dataclasses import dataclass

from infctx.errors import UserError


@dataclass(frozen=True)
class Hardware:
    """`api.evaluate` describes the fields."""

    device: str
    devices: int
    precision: str | int | None
    ctx_len: int
    microbatch_size: int | None

    def __post_init__(self) -> None:
        require_positive(ctx_len=self.ctx_len, microbatch_size=self.microbatch_size)


def require_positive(**values: int | None) -> None:
    for name, value in values.items():
        if value is not None and value < 1:
            raise UserError(f"{name} ({value}) must be at least 1.")
