"""Model directories: RWKV-4 and 7 for transformers, and RWKV-6 and 7 for flash-linear-attention (fla)."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor

from infctx.errors import UserError
from infctx.model.spec import ModelSpec
from infctx.tokenizer.convert import tokenizer_files
from infctx.weights.export.model import ModelExport, chat_form
from infctx.weights.hub import CONFIG, WEIGHT_FILES
from infctx.weights.pretrained import HF_PARTS, to_fla
from infctx.weights.write import check_directory_target, read_export_record, save_directory

log = logging.getLogger(__name__)

_Convert = Callable[[Mapping[str, Tensor], ModelSpec], dict[str, Tensor]]


def write_hf(export: ModelExport) -> None:
    spec = export.spec
    if spec.n_layer == 1:
        raise export.refuse("transformers", "a single layer")
    export.require_equal_widths("transformers")
    if spec.arch == "v4":
        _write_directory(export, _v4_config(spec), _to_hf_v4)
        return
    if spec.head_size != 64:  # Its epsilon grows with the head size, and RWKV's does not.
        raise export.refuse(
            "transformers", f"a head size other than 64, and this one's is {spec.head_size}", instead="fla"
        )
    for_fla_only = ("hidden_ratio", "hidden_act", "norm_first", "norm_bias", "fuse_norm")
    config = {key: value for key, value in _fla_config(spec).items() if key not in for_fla_only}
    _write_directory(export, config | {"architectures": ["Rwkv7ForCausalLM"]}, _to_hf_v7)
    log.info("This layout needs Rwkv7ForCausalLM, which transformers 5.27 lacks. With that version, use --format fla.")


def write_fla(export: ModelExport) -> None:
    spec = export.spec
    if spec.arch == "v7" and spec.n_layer == 1:
        raise export.refuse("fla", "a single layer")
    # For RWKV-6, fla computes the attention width from a ratio, and rounds down.
    if spec.arch == "v7" or spec.dim_att != int(spec.n_embd * (spec.dim_att / spec.n_embd)):
        export.require_equal_widths("fla")
    _write_directory(export, _fla_config(spec), to_fla)


def _v4_config(spec: ModelSpec) -> dict[str, object]:
    return {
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


def _fla_config(spec: ModelSpec) -> dict[str, object]:
    config: dict[str, object] = {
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


def _to_hf_v4(weights: Mapping[str, Tensor], spec: ModelSpec) -> dict[str, Tensor]:
    renamed = {".".join(HF_PARTS.get(part, part) for part in name.split(".")): weights[name] for name in weights}
    return {name if name == "head.weight" else f"rwkv.{name}": tensor for name, tensor in renamed.items()}


def _to_hf_v7(weights: Mapping[str, Tensor], spec: ModelSpec) -> dict[str, Tensor]:
    padded = {f"blocks.0.att.v{part}": weights[f"blocks.1.att.v{part}"].mul(0) for part in range(3)} | dict(weights)
    return {name if name == "head.weight" else f"rwkv7.{name}": tensor for name, tensor in padded.items()}


def _write_directory(export: ModelExport, config: dict[str, object], convert: _Convert) -> None:
    """Write the config, the converted weights and the tokenizer in the place of an earlier export's files."""
    try:
        tokenizer, cause = export.tokenizer(), "The vocabulary's size does not tell which; add --tokenizer."
    except UserError as error:
        if export.recorded.tokenizer:  # A directory is useful without one, so only a recorded or named one must load.
            raise
        tokenizer, cause = None, str(error)
    if tokenizer:
        texts = tokenizer_files(tokenizer, export.spec.vocab_size, chat_form(export.recorded, tokenizer))
    else:
        log.warning(f"The directory gets NO tokenizer. {cause}")
        texts = {}
    config |= dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.end_token if tokenizer else 0)
    config |= dict.fromkeys(("dtype", "torch_dtype"), str(export.dtype).removeprefix("torch."))  # Its new and old name.
    config["tie_word_embeddings"] = False

    record = replace(export.record, files=[WEIGHT_FILES[0], CONFIG, *texts])
    earlier = old.files if (old := read_export_record(export.path / WEIGHT_FILES[0])) else []
    check_directory_target(export.path, export.inputs, [*record.files, *WEIGHT_FILES], earlier, export.force)
    tensors, texts[CONFIG] = convert(export.tensors(), export.spec), json.dumps(config, indent=2)
    save_directory(export.path, WEIGHT_FILES[0], tensors, record.as_metadata(), texts, earlier)
