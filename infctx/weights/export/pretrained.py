"""Model directories: RWKV-4 and 7 for transformers, and RWKV-6 and 7 for flash-linear-attention (fla)."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from infctx.errors import UserError
from infctx.model.spec import ModelSpec
from infctx.tokenizer import Tokenizer
from infctx.tokenizer.convert import tokenizer_files
from infctx.weights.export.chat_template import chat_form
from infctx.weights.export.model import ModelExport
from infctx.weights.fla_layout import to_fla
from infctx.weights.pretrained import HF_PARTS
from infctx.weights.targets import CONFIG, EXPORT_KEY, WEIGHT_FILES, check_directory_target, exported_files
from infctx.weights.write import save_directory

log = logging.getLogger(__name__)


def write_hf(export: ModelExport) -> None:
    spec = export.spec
    if spec.n_layer == 1:
        raise UserError("transformers cannot build an RWKV with a single layer. Use --format pth or safetensors.")
    if spec.dim_att != spec.n_embd:
        raise UserError(
            f"transformers keeps no state for a model whose attention width ({spec.dim_att}) is not its width "
            f"({spec.n_embd}). Use --format pth or safetensors."
        )
    if spec.arch == "v7":
        _write_hf_v7(export)
        return
    config = {
        "architectures": ["RwkvForCausalLM"],
        "model_type": "rwkv",
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.n_embd,
        "attention_hidden_size": spec.dim_att,
        "intermediate_size": spec.dim_ffn,
        "num_hidden_layers": spec.n_layer,
        "layer_norm_epsilon": 1e-5,
        # Halving the activations guards fp16 against overflow, but the norms' epsilon makes it change the logits.
        "rescale_every": 0,
    }
    _write_directory(export, config, _to_hf)


def _write_hf_v7(export: ModelExport) -> None:
    spec = export.spec
    if spec.head_size != 64:  # Its epsilon grows with the head size, and RWKV's does not.
        raise UserError(
            f"Hugging Face's RWKV-7 computes another model at a head size other than 64, and this one's is "
            f"{spec.head_size}. Use --format fla."
        )
    for_fla_only = ("hidden_ratio", "hidden_act", "norm_first", "norm_bias", "fuse_norm")
    config = {key: value for key, value in _fla_config(spec).items() if key not in for_fla_only}
    _write_directory(export, config | {"architectures": ["Rwkv7ForCausalLM"]}, _to_hf_v7)
    log.info("This layout needs Rwkv7ForCausalLM, which transformers 5.27 lacks. With that version, use --format fla.")


def write_fla(export: ModelExport) -> None:
    spec = export.spec
    problem = None
    if spec.arch == "v7" and spec.n_layer == 1:
        problem = "a single layer"
    elif spec.dim_att != (spec.n_embd if spec.arch == "v7" else int(spec.n_embd * (spec.dim_att / spec.n_embd))):
        problem = f"the attention width {spec.dim_att} at the width {spec.n_embd}"
    if problem:
        raise UserError(f"fla cannot build an RWKV-{spec.arch[1:]} with {problem}. Use --format pth or safetensors.")
    _write_directory(export, _fla_config(spec), to_fla)


def _fla_config(spec: ModelSpec) -> dict[str, Any]:
    config = {
        "architectures": [f"RWKV{spec.arch[1:]}ForCausalLM"],
        "model_type": f"rwkv{spec.arch[1:]}",
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.n_embd,
        "hidden_ratio": spec.dim_ffn / spec.n_embd,
        "intermediate_size": spec.dim_ffn,
        "num_hidden_layers": spec.n_layer,
        "num_heads": spec.n_head,
        "hidden_act": "sqrelu",
        "norm_eps": 1e-5,
        "norm_first": True,
        "norm_bias": True,
        "fuse_norm": False,
    }
    if spec.arch == "v6":
        ranks = {"proj_low_rank_dim": spec.ranks["time_maa"], "gate_low_rank_dim": spec.ranks["time_decay"]}
        return config | ranks | dict.fromkeys(("expand_k", "expand_v"), spec.dim_att / spec.n_embd)
    pairs = {"decay": "w", "a": "a", "v": "v", "gate": "g"}
    ranks = {f"{theirs}_low_rank_dim": spec.ranks[ours] for theirs, ours in pairs.items()}
    return config | ranks | {"head_dim": spec.head_size}


def _to_hf(weights: Mapping[str, Tensor], spec: ModelSpec) -> dict[str, Tensor]:
    def renamed(name: str) -> str:
        return name if name == "head.weight" else ".".join(["rwkv", *(HF_PARTS.get(p, p) for p in name.split("."))])

    return {renamed(name): tensor for name, tensor in weights.items()}


def _to_hf_v7(weights: Mapping[str, Tensor], spec: ModelSpec) -> dict[str, Tensor]:
    unused = {f"blocks.0.att.v{part}": weights[f"blocks.1.att.v{part}"].mul(0) for part in range(3)}
    return {
        name if name == "head.weight" else f"rwkv7.{name}": tensor for name, tensor in {**unused, **weights}.items()
    }


def _write_directory(
    export: ModelExport, config: dict[str, Any], convert: Callable[[Mapping[str, Tensor], ModelSpec], dict[str, Tensor]]
) -> None:
    """Write the config, the converted weights and the tokenizer in the place of an earlier export's files."""
    tokenizer = _optional_tokenizer(export)
    config = config | {
        **dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.end_token if tokenizer else 0),
        **dict.fromkeys(("dtype", "torch_dtype"), str(export.dtype).removeprefix("torch.")),  # Its new and old name.
        "tie_word_embeddings": False,
    }
    texts = (
        tokenizer_files(tokenizer, export.spec.vocab_size, chat_form(export.metadata, tokenizer)) if tokenizer else {}
    )
    check_directory_target(export.path, export.inputs, [CONFIG, *texts], export.force)
    record = replace(export.record, files=[WEIGHT_FILES[0], CONFIG, *texts])
    save_directory(
        export.path,
        WEIGHT_FILES[0],
        convert(export.tensors(), export.spec),
        {EXPORT_KEY: record.to_json()},
        texts | {CONFIG: json.dumps(config, indent=2)},
        exported_files(export.path),
    )


def _optional_tokenizer(export: ModelExport) -> Tokenizer | None:
    """Load the tokenizer. A directory is useful without one, so only a recorded or named one must load."""
    try:
        tokenizer, cause = export.tokenizer(), "The vocabulary's size does not tell which; add --tokenizer."
    except UserError as error:
        if export.metadata.tokenizer:
            raise
        tokenizer, cause = None, str(error)
    if tokenizer is None:
        log.warning(f"The directory gets NO tokenizer. {cause}")
    return tokenizer
