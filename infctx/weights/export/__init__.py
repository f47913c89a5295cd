"""The export formats. This table needs no torch, since the command's help is made from it.

To add a format, add a line here and a module in this package with a function `write_NAME(export: ModelExport)`.
If infctx cannot read the format, a function `NAME_shapes(path)` lists its tensors for `--debug`.
"""

from pathlib import PurePath
from typing import NamedTuple


class Format(NamedTuple):
    module: str | None
    """The module that writes a whole model. None for the formats that hold only the tuned part."""
    default_name: str
    """The output's name if the user gives none. A name without a suffix is a directory."""
    summary: str
    architectures: tuple[str, ...] = ()
    """The generations that the format is limited to. Such a format cannot hold a tuned state either."""

    @property
    def suffix(self) -> str:
        return PurePath(self.default_name).suffix


FORMATS = {
    "pth": Format("model", "rwkv_model.pth", "for the rwkv package and most RWKV programs"),
    "safetensors": Format("model", "rwkv_model.safetensors", "the same tensors in a safetensors file"),
    "hf": Format("pretrained", "rwkv_model_hf", "a directory for transformers", ("v4", "v7")),
    "fla": Format("pretrained", "rwkv_model_fla", "a directory for flash-linear-attention", ("v6", "v7")),
    "gguf": Format("gguf", "rwkv_model.gguf", "a file for llama.cpp, with a Modelfile for Ollama", ("v6", "v7")),
    "adapter": Format(None, "adapter", "only the adapter, as a directory for peft"),
    "state": Format(None, "rwkv_state.pth", "only the tuned state"),
}
Q8_0 = "q8_0"
DTYPES = {"bf16": "bfloat16", "fp32": "float32", Q8_0: "float32"}
"""The torch dtype that each choice reads the weights in."""


def generations(architectures: tuple[str, ...]) -> str:
    """Name the generations, as in "RWKV-6 and 7"."""
    return f"RWKV-{' and '.join(arch[1:] for arch in architectures)}"
