"""The model that a run starts from. It stays empty until it is known which part of it each rank holds."""

from pathlib import Path

import torch

from infctx.config.model import ModelOptions
from infctx.errors import UserError
from infctx.model.building import empty_model
from infctx.model.matrices import matrices
from infctx.model.rwkv import RWKV
from infctx.model.spec import ModelSpec
from infctx.training.finetune import Tuning
from infctx.training.flops import TokenFlops
from infctx.training.hardware import StrategyTraits
from infctx.training.optimizer import check_optimizer, optimizer_class
from infctx.weights.fingerprint import Fingerprint, fingerprint
from infctx.weights.lazy import Weights
from infctx.weights.load import interpret_file
from infctx.weights.read import find_file, fingerprint_of

# Graphs with and without gradients, resets and a first value, and for axes of length 1, which torch specializes.
_COMPILED_VARIANTS = 64


class StartingModel:
    """Opens `model.load_model`, checks it against the options, and adds the adapters that they ask for."""

    def __init__(self, options: ModelOptions, strategy: StrategyTraits, spec: ModelSpec | None = None) -> None:
        """A `spec` stands in for a file in bf16, in a run that is only planned."""
        settings = {key: getattr(options, key) for key in ("wkv_backend", "fused_kernels", "dropout")}
        if spec:
            with torch.device("meta"):
                self.model = RWKV(spec, **settings)
            self.weights = Weights({name: tensor.bfloat16() for name, tensor in self.model.state_dict().items()})
            path, self.path, self.fingerprint = "--size", "", Fingerprint("", "")
        elif path := options.load_model or "":
            self.model, self.weights = interpret_file(path, lambda weights: (empty_model(weights, **settings), weights))
            self.path, self.fingerprint = str(find_file(path).resolve()), fingerprint_of(path)
        else:
            raise UserError("model.load_model is not set. Name a .pth file; `infctx init` makes an untrained one.")
        self.stored_bytes = sum(piece.nbytes for stored in self.weights.stored.values() for piece in stored.pieces)
        for key in ("n_layer", "n_embd", "vocab_size", "dim_att", "dim_ffn"):
            configured, actual = getattr(options, key), getattr(self.model.spec, key)
            if configured not in (None, -1, actual):
                raise UserError(
                    f"model.{key} is {configured}, but {path!r} has {actual}. "
                    "Remove the key, or load the model that you meant."
                )
        self.tuning = Tuning(self.model, options, self.fingerprint)
        self.optimizer_class = optimizer_class(options)
        check_optimizer(self.model, options, strategy)
        self.token_flops = TokenFlops.of(self.model)

        additions = filter(None, (options.load_adapter, options.load_state))
        self.addition_paths = [str(Path(addition).expanduser().resolve()) for addition in additions]
        """The adapter and the state that the config starts from."""
        self.additions_fingerprint = fingerprint(Weights(self.tuning.given)).full if self.tuning.given else ""

    def frozen_dtypes(self, compute_dtype: torch.dtype) -> dict[str, torch.dtype]:
        """Return the frozen parameters that can be held in 16 bits without changing the result, with their dtypes.

        A matrix takes the compute dtype, so that no matmul casts it again. If checkpoints hold it, it must keep its
        values, as the embedding must: those take the file's dtype, provided that it has 16 bits.
        """
        dtypes, stored = {}, self.weights.stored
        for name, parameter in (matrices(self.model) | {"emb.weight": self.model.emb.weight}).items():
            if parameter.requires_grad or compute_dtype.itemsize != 2:
                continue
            if not self.tuning.saves(name) and name != "emb.weight":
                dtypes[name] = compute_dtype
            elif name in stored and stored[name].dtype.itemsize == 2:
                dtypes[name] = stored[name].dtype
        return dtypes

    def take_weights(self, compute_dtype: torch.dtype) -> Weights:
        """Return the weights and drop our reference, so the mmap can close."""
        for name, dtype in self.frozen_dtypes(compute_dtype).items():
            parameter = self.model.get_parameter(name)
            parameter.data = parameter.data.to(dtype)
        weights, self.weights = self.weights, Weights({})
        return weights

    def compile_blocks(self) -> None:
        """Apply `torch.compile` to the blocks: once for all lengths, with the WKV kernels left as they are."""
        config = torch._dynamo.config
        config.recompile_limit = max(config.recompile_limit, _COMPILED_VARIANTS)
        config.optimize_ddp = False  # It splits graphs to overlap a reduction that only a step's last pass has.
        # Disable duck shaping: if T == n_embd at first, dynamo ties the two.
        torch.fx.experimental._config.use_duck_shape = False
        for block in self.model.blocks:
            # Use torch's own random numbers, so that both passes over a segment get the same dropout masks.
            block.compile(dynamic=True, options={"fallback_random": True})
