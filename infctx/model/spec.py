"""A model's generation and sizes, read from its weights or chosen for a new one."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from infctx.errors import UserError

ARCHITECTURES = ("v4", "v5.0", "v5.1", "v5.2", "v6", "v7")
HEAD_SIZES = range(8, 129)
PUBLISHED_SIZES = {
    "0.1B": (12, 768),
    "0.4B": (24, 1024),
    "1.5B": (24, 2048),
    "2.9B": (32, 2560),
    "7.2B": (32, 4096),
    "13.3B": (61, 4096),
}
"""The layers and the width of the published RWKV-7 models."""

_OTHER_MODEL = "Use an RWKV-4, 5, 6 or 7 model."
_THEIR_MERGE = "Merge it into its base model with the program that trained it, and use the model that this gives."
# A pattern in a tensor's name, what it shows the file to be, and the remedy. The first row that matches wins.
_UNSUPPORTED = (
    (
        r"^base_model\.",
        "the tensor file of a peft adapter",
        "Name the directory that has it and its adapter_config.json.",
    ),
    (r"\.init_lora_[AB]$", "the start of one of RWKV-PEFT's PiSSA adapters", _THEIR_MERGE),
    (r"\.lora_[AB]$", "a LoRA or PiSSA file of RWKV-PEFT or RWKV-LM-LoRA, which records no alpha", _THEIR_MERGE),
    (r"\.(disha|gbmm|bone)$", "a MiSS (DiSHA, Bone) file of RWKV-PEFT", _THEIR_MERGE),
    (r"\.(miss|bone)_block|\.weight\.D$", "a MiSS (DiSHA, Bone) adapter", _THEIR_MERGE),
    (r"\.lora_[AB]\.", "a LoRA adapter without its config", _THEIR_MERGE),
    (r"(?i)(^|[._])rosa", "RWKV-8 (ROSA)", _OTHER_MODEL),
    (r"^blocks\.\d+\.qkv\.", "RWKV-7b", _OTHER_MODEL),
    (r"\.ffn\.s_emb", "RWKV-7a", _OTHER_MODEL),
    (r"\.tiny_[qkv]\.", "RWKV-4a, with tiny attention", _OTHER_MODEL),
    (r"\.att\.qq\.", "RWKV-4b, with attention", _OTHER_MODEL),
    (r"\.att\.time_mix$", "RWKV-2", _OTHER_MODEL),
    (r"^head_[qk]\.", "an RWKV with head-QK attention", _OTHER_MODEL),
    (r"\.ffnPre\.", "an RWKV with a pre-FFN first layer", _OTHER_MODEL),
    (r"\.experts\.", "a mixture of experts", _OTHER_MODEL),
    (r"\.(self_attn|c_attn|query_key_value)\.", "a transformer, or a hybrid with one", _OTHER_MODEL),
)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    arch: str
    n_layer: int
    n_embd: int
    vocab_size: int
    dim_att: int
    dim_ffn: int
    head_size: int
    """1 in RWKV-4, whose channels are independent."""
    ranks: Mapping[str, int] = field(default_factory=dict)
    """The inner widths of the low-rank projections, such as w1 @ w2, by name."""
    has_time_first: bool = False
    """Whether the bonus is stored as a logarithm, `time_first`, and not as it is, `time_faaaa`."""
    first_layer_has_value_mix: bool = False
    """Whether an RWKV-7 file holds layer 0's unused `v0`, `v1` and `v2`."""
    has_initial_state: bool = False
    """Whether samples start from a trained state, `time_state`, and not from zero."""

    def __post_init__(self) -> None:
        for name in ("n_layer", "n_embd", "vocab_size", "dim_att", "dim_ffn"):
            if getattr(self, name) < 1:
                raise UserError(f"{name} is {getattr(self, name)}; it must be at least 1.")
        if self.arch != "v4" and self.head_size not in HEAD_SIZES:
            raise UserError(f"The head size is {self.head_size}; sizes {HEAD_SIZES[0]} to {HEAD_SIZES[-1]} work.")
        if self.dim_att % self.head_size:
            raise UserError(
                f"The width {self.dim_att} is not a multiple of the head size {self.head_size}. "
                "Change n_embd or head_size."
            )

    @property
    def n_head(self) -> int:
        return self.dim_att // self.head_size

    def __str__(self) -> str:
        heads = "" if self.arch == "v4" else f"head size {self.head_size}, "
        return f"RWKV-{self.arch[1:]}, {self.n_layer} layers x {self.n_embd}, {heads}vocabulary {self.vocab_size:,}"


def new_spec(
    arch: str, n_layer: int, n_embd: int, vocab_size: int, head_size: int = 64, dim_ffn: int | None = None
) -> ModelSpec:
    """Return the spec of a new model, with the inner widths that RWKV-LM recommends."""
    arch = {"v5": "v5.2"}.get(arch, arch)
    if arch not in ARCHITECTURES:
        raise UserError(f"Unknown architecture {arch!r}; choose from {', '.join(ARCHITECTURES)}.")
    ranks = {}
    if arch == "v6":
        ranks = {"time_maa": 32, "time_decay": 64} if n_embd < 4096 else {"time_maa": 64, "time_decay": 128}
    if arch == "v7":
        factors = {"w": 2.5, "a": 2.5, "v": 1.7, "g": 5.0}
        ranks = {name: 32 * max(1, round(factor * abs(n_embd) ** 0.5 / 32)) for name, factor in factors.items()}
    if dim_ffn is None:
        dim_ffn = 4 * n_embd if arch in ("v4", "v5.0", "v7") else 32 * max(1, int(3.5 * n_embd) // 32)
    return ModelSpec(
        arch=arch,
        n_layer=n_layer,
        n_embd=n_embd,
        vocab_size=vocab_size,
        dim_att=n_embd,
        dim_ffn=dim_ffn,
        head_size=1 if arch == "v4" else head_size,
        ranks=ranks,
        has_time_first=arch in ("v4", "v5.0"),
        first_layer_has_value_mix=arch == "v7",
    )


def published_spec(size: str) -> ModelSpec:
    """Return the spec of a published RWKV-7. Its low-rank widths may differ from the real file's."""
    if (name := {"13B": "13.3B"}.get(size.upper(), size.upper())) not in PUBLISHED_SIZES:
        raise UserError(
            f"--size is {size!r}; it must be one of {', '.join(PUBLISHED_SIZES)}. "
            "For another shape, make a model with `infctx init`."
        )
    return new_spec("v7", *PUBLISHED_SIZES[name], vocab_size=65536)


def read_spec(weights: Mapping[str, Tensor]) -> ModelSpec:
    """Infer the spec from a few of the weights. `empty_model` checks that all of them fit it."""

    def size(key: str, axis: int) -> int:
        if key not in weights:
            raise UserError(f"The tensor {key!r} is missing.")
        if weights[key].dim() <= axis:
            raise UserError(f"The tensor {key!r} has the shape {tuple(weights[key].shape)}, which has too few axes.")
        return weights[key].shape[axis]

    arch = _detect_arch(weights)
    n_layer = len({match[1] for key in weights if (match := re.match(r"blocks\.(\d+)\.", key))})
    dim_att = size("blocks.0.att.key.weight", 0)
    ranks = {}
    if arch == "v4":
        head_size = 1
    elif arch == "v7":
        head_size = size("blocks.0.att.r_k", 1)
        ranks = {name: size(f"blocks.0.att.{name}1", 1) for name in "wag"}
        if n_layer > 1 or "blocks.0.att.v1" in weights:
            ranks["v"] = size(f"blocks.{n_layer - 1}.att.v1", 1)
    elif arch == "v6":
        head_size = size("blocks.0.att.time_faaaa", 1)
        ranks = {"time_maa": size("blocks.0.att.time_maa_w2", 1), "time_decay": size("blocks.0.att.time_decay_w1", 1)}
    else:
        head_size = dim_att // max(1, size("blocks.0.att.time_decay", 0))
    return ModelSpec(
        arch=arch,
        n_layer=n_layer,
        n_embd=size("emb.weight", 1),
        vocab_size=size("emb.weight", 0),
        dim_att=dim_att,
        dim_ffn=size("blocks.0.ffn.key.weight", 0),
        head_size=head_size,
        ranks=ranks,
        has_time_first="blocks.0.att.time_first" in weights,
        first_layer_has_value_mix="blocks.0.att.v1" in weights,
        has_initial_state=arch != "v4" and "blocks.0.att.time_state" in weights,
    )


def unsupported_kind(names: Iterable[str]) -> str | None:
    """Say what a file with these tensors is and what to do, if it is of a kind that is known and not supported."""
    names = list(map(str, names))
    for pattern, kind, remedy in _UNSUPPORTED:
        if name := next(filter(re.compile(pattern).search, names), None):
            return f"It is {kind}: the supported models have no place for {name!r}. {remedy}"
    return None


def _detect_arch(weights: Mapping[str, Tensor]) -> str:
    if problem := unsupported_kind(weights):
        raise UserError(problem)
    if weights and all(key.endswith("time_state") for key in weights):
        raise UserError("It is a state file. Give it as model.load_state or --state, beside its model.")
    if "emb.weight" not in weights or "blocks.0.att.key.weight" not in weights:
        first_keys = ", ".join(repr(key) for key in list(weights)[:3])
        raise UserError(
            "It is not an RWKV model in the official layout, which has 'emb.weight' and 'blocks.0.att.key.weight'. "
            f"Its first keys are {first_keys or 'missing'}."
        )
    att = {key.removeprefix("blocks.0.att."): weights[key] for key in weights if "blocks.0.att." in key}
    if "r_k" in att or "x_r" in att:
        return "v7"
    if "time_maa_k" in att:
        return "v6"
    if "ln_x.weight" not in att:
        return "v4"
    if "gate.weight" not in att:
        return "v5.0"
    return "v5.2" if "time_decay" in att and att["time_decay"].numel() == len(att["key.weight"]) else "v5.1"
