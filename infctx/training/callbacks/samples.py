"""Sample generations after each validation: for the terminal, a text file and the loggers."""

import logging
import os
import textwrap
from contextlib import nullcontext, suppress
from dataclasses import fields
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from torch import Tensor

from infctx.config.model import SampleOptions
from infctx.console import encodable, printable
from infctx.data.formats.template import Template
from infctx.data.formats.types import Turn
from infctx.data.metadata import on_this_machine
from infctx.errors import RunStopped, UserError
from infctx.generate import TextGenerator, check_prompt, continuation, sampler
from infctx.generate.chat import Conversation, Prompter
from infctx.training.lightning_compat import InfctxTrainer
from infctx.training.module import RWKVModule
from infctx.training.run import Run
from infctx.weights.metadata import ModelMetadata, tokenizer_for

log = logging.getLogger(__name__)


def make_samples(run: Run) -> "Samples | None":
    """Return the callback, or None if the run writes no samples."""
    options = run.config.model
    if not options.sample_prompts:
        for key in fields(SampleOptions):
            if key.name != "sample_prompts" and getattr(options, key.name) != key.default:
                log.warning(f"model.{key.name} has no effect without model.sample_prompts.")
        return None
    if not run.validates:
        log.warning(
            "model.sample_prompts has no effect: samples are written after each validation, and this run has none. "
            "It needs validation rows, a trainer.limit_val_batches above 0, and an interval that is within the run."
        )
        return None
    return Samples(run)


class Samples(Callback):
    """Generates text after each validation. All ranks run the same passes, as sharded weights require."""

    def __init__(self, run: Run) -> None:
        self._run, self._options = run, run.config.model
        metadata, vocab_size = run.tokenizer_metadata, run.spec.vocab_size
        settings = on_this_machine(metadata.tokenizer_settings, run.data_options)
        self._template = None
        if self._options.sample_chat is not False and metadata.template:
            self._template = Template.from_json(metadata.template)
        elif self._options.sample_chat:
            log.warning("The data records no template, so model.sample_chat uses RWKV's standard one.")
            self._template = Template()
        try:
            self._tokenizer = tokenizer_for(ModelMetadata(vocab_size, metadata), settings=settings)
            for prompt in self._options.sample_prompts:
                check_prompt(self._prompt_tokens(prompt), self._tokenizer, vocab_size)
        except UserError as error:
            raise UserError(f"model.sample_prompts cannot be used. {error}") from error

    def _prompt_tokens(self, prompt: str) -> list[int]:
        if self._template is None:
            return self._tokenizer.encode(prompt)
        if not prompt.strip():
            raise UserError("One is empty, which is no message to answer. Remove it, or set model.sample_chat false.")
        return self._template.prompt_tokens([Turn.of("user", prompt)], self._tokenizer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer, module, run = InfctxTrainer.of(trainer), RWKVModule.of(pl_module), self._run
        directory = trainer.log_directory()
        # Compiling for passes of one token would take longer than they do.
        eager = torch.compiler.set_stance("force_eager") if run.compiles else nullcontext()
        with eager, run.average.in_use() if run.average else nullcontext(), trainer.precision_plugin.val_step_context():
            samples = [(prompt, self._generate(module, prompt)) for prompt in self._options.sample_prompts]
        if not trainer.is_global_zero:
            return
        step = trainer.global_step if run.trains else run.first_step
        labels = ("Prompt: ", "Reply:  " if self._template else "Model:  ")
        parts = (label + printable(text) for sample in samples for label, text in zip(labels, sample, strict=True))
        body = "\n".join("  " + part.replace("\n", "\n" + " " * 10) for part in parts)
        report = f"Samples {f'after step {step:,}' if step else 'of the starting model'}:\n{body}\n"
        module.print(encodable(report))
        if not trainer.fast_dev_run:
            _append(report + "\n", directory)
        logged_step = max(0, step - 1)  # The loggers count steps from 0.
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):  # It renders Markdown, except in indented lines.
                with suppress(OSError):  # The logger reports that itself, at its next metric.
                    logger.experiment.add_text("samples", textwrap.indent(body, "    "), logged_step)
            elif isinstance(logger, WandbLogger):
                rows: list[list[Any]] = [[step, *sample] for sample in samples]
                logger.log_text("samples", columns=["step", "prompt", "text"], data=rows, step=logged_step)

    def _generate(self, module: RWKVModule, prompt: str) -> str:
        options, trainer = self._options, InfctxTrainer.of(module.trainer)
        sample = sampler(options.sample_temperature, options.sample_top_p, module.record.seed)

        def choose(logits: Tensor) -> int:
            """Return the first rank's token, since rounding may differ between devices. All ranks stop if one must."""
            # Logits that have overflowed must not end the run: the next step may yet be skipped.
            token = sample(logits.float().nan_to_num()) if trainer.is_global_zero else 0
            votes = torch.tensor([token, trainer.coordinator.stop_signal], device=trainer.strategy.root_device)
            token, stop = trainer.strategy.reduce(votes, reduce_op="max").tolist()
            if stop:
                raise RunStopped(stop)
            return token

        generator = TextGenerator(module.model, self._tokenizer, choose, module.stepper.network, module.sizes.ctx_len)
        if self._template is None:
            return "".join(continuation(generator, prompt, options.sample_tokens))
        return "".join(Conversation(generator, Prompter(self._template)).reply(prompt, options.sample_tokens))


def _append(text: str, directory: str) -> None:
    try:
        files = get_filesystem(directory)
        files.makedirs(directory, exist_ok=True)
        with files.open(os.path.join(directory, "samples.txt"), "ab") as file:
            file.write(text.encode())
    except OSError as error:  # This must not end the run.
        log.warning(f"The samples could not be saved in {directory!r}: {error.strerror or error}.")
