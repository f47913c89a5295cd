"""The keys under `model:` that choose what is trained: adapters, state tuning and freezing."""

from dataclasses import dataclass, field
from typing import Literal

from infctx.errors import UserError


@dataclass(frozen=True, kw_only=True)
class TuningOptions:
    """Fine-tuning only a part of the model"""

    lora_r: int = 0
    """The LoRA rank. Above 0, the model is frozen, and low-rank matrices A and B are trained beside each linear layer
    of its blocks. That needs a fraction of the memory and gives small checkpoints, but can learn less. Start with 16
    and an lr_init of 2e-4; raise it to teach much new material. 0 trains the full model."""
    lora_alpha: float | None = None
    """LoRA's output is scaled by lora_alpha / lora_r, so a higher value acts like a higher learning rate. null is twice
    lora_r, which rarely needs changing."""
    lora_dropout: float = 0.0
    """The dropout probability for the adapter's inputs. Try 0.05 if the validation loss rises while the training
    loss falls; it costs a little speed."""
    lora_target_modules: list[str] = field(default_factory=list)
    """The linear layers that get an adapter, by the end of their names, such as [att.key, att.value] or [ffn.*]. Fewer
    save a little memory and learn less. An empty list selects all of the blocks' linear layers."""
    lora_modules_to_save: list[str] = field(default_factory=list)
    """Modules that are trained in full beside an adapter, and saved with it. After `infctx resize`, give [emb, head],
    or the new tokens learn nothing. Each costs as much memory as in full training."""
    miss_r: int = 0
    """The rank of MiSS, the adapter that RWKV-PEFT recommends, to use instead of LoRA. It trains one small matrix
    beside each linear layer. Start with 32, which has as many parameters as a lora_r of 16, and an lr_init of 2e-5.
    lora_dropout, lora_target_modules and lora_modules_to_save apply to it too."""
    load_adapter: str | None = None
    """A directory from `infctx export --format adapter`, or from the peft library, to train further. It turns LoRA or
    MiSS on with the adapter's rank, alpha and layers; if you set those keys too, they must match."""
    state_tuning: bool = False
    """Freeze the model and train only the state that every sample starts from, which acts like a learned prompt. It is
    the cheapest way to set a style or a task, and teaches no new facts. Start with lr_init 1 and lr_final 0.01. It
    works for RWKV-5 to 7, and can be combined with LoRA or MiSS."""
    state_lr: float | None = None
    """The state's peak learning rate when it is tuned beside LoRA or MiSS. It follows their schedule in proportion.
    null is lr_init, at which the state hardly moves. Try 0.01, and compare the validation loss."""
    load_state: str | None = None
    """A file from `infctx export --format state` to train further, instead of starting from zero. It turns
    state_tuning on."""
    freeze_layers: int = 0
    """Freeze the first N blocks, which saves their gradients and optimizer state. With emb in freeze_patterns it saves
    their backward pass too. Try half of them on little data."""
    freeze_patterns: list[str] = field(default_factory=list)
    """Freeze the modules or parameters with these names, such as [emb, head] or [blocks.*.ffn, time_decay]; * matches
    any text. This saves their gradients and optimizer state."""
    quantization: Literal["int8", "nf4"] | None = None
    """With an adapter or state tuning, keep the blocks' frozen matrices in 8 or 4 bits instead of 16. Use it when the
    model does not fit otherwise: steps are slower, and nf4 costs some quality. It needs the quantization extra."""

    @property
    def uses_lora(self) -> bool:
        """Whether the run trains an adapter, of LoRA or of MiSS."""
        return self.lora_r > 0 or self.miss_r > 0 or bool(self.load_adapter)

    @property
    def tunes_state(self) -> bool:
        return self.state_tuning or bool(self.load_state)

    def check_tuning(self) -> None:
        for key in ("lora_r", "miss_r", "freeze_layers"):
            if getattr(self, key) < 0:
                raise UserError(f"model.{key} is {getattr(self, key)}; it must be 0 or more.")
        for key in ("lora_alpha", "state_lr"):
            if getattr(self, key) is not None and not getattr(self, key) > 0:
                raise UserError(f"model.{key} is {getattr(self, key)}; it must be more than 0, or null.")
        if self.miss_r and self.lora_r:
            raise UserError("model.miss_r and model.lora_r are both set. For MiSS, set model.lora_r to 0.")
        if self.miss_r and self.lora_alpha:
            raise UserError("model.lora_alpha is set, but MiSS has no scale. Set the key to null.")
        if self.state_lr and not self.tunes_state:
            raise UserError("model.state_lr is set, but no state is tuned. Set model.state_tuning, or remove the key.")
        if self.state_lr and not self.uses_lora:
            raise UserError("model.state_lr is for a state beside an adapter. Without one, set model.lr_init instead.")
        # A warning would not do: without the rank, the whole model would be trained at LoRA's learning rate.
        for key in ("lora_alpha", "lora_dropout", "lora_target_modules", "lora_modules_to_save"):
            if getattr(self, key) and not self.uses_lora:
                raise UserError(f"model.{key} is set, but LoRA is off. Set model.lora_r (try 16), or remove the key.")
        if self.quantization and not (self.uses_lora or self.tunes_state):
            raise UserError(
                f"model.quantization is {self.quantization!r}, and quantized weights cannot be trained. "
                "Set model.lora_r or model.state_tuning, or remove the key."
            )
