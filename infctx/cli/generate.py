"""`infctx generate`"""

import argparse
from functools import partial
from itertools import chain

from infctx.cli.parser import SEED, ShortErrors, add_mismatch_flag, number
from infctx.config.precision import LIGHTNING_NAMES
from infctx.errors import UserError

_TEXT_TOKENS, _REPLY_TOKENS = 200, 1000


def generate(arguments: list[str]) -> None:
    args = _parse(arguments)

    from infctx.cli.generate_setup import tokenizer_and_template
    from infctx.cli.model_flags import read_model_flags
    from infctx.cli.talking import show, show_reply, talk
    from infctx.generate import TextGenerator, continuation, sampler
    from infctx.generate.chat import Conversation
    from infctx.ops.devices import choose_device, usable_precision
    from infctx.weights.inference import explaining_lack_of_memory, load_at
    from infctx.weights.load import interpret_file

    device = choose_device(args.device)
    precision = usable_precision(args.precision, device, token_by_token=True)
    spec, state = read_model_flags(args.model, args.base, args.state)
    tokenizer, template = tokenizer_and_template(args, spec.vocab_size)
    load = partial(load_at, precision, device=device, state=state, as_exported=True)
    model, autocast = interpret_file(args.model, load, args.base)
    writer = TextGenerator(model, tokenizer, sampler(args.temperature, args.top_p, args.seed), autocast=autocast)
    with explaining_lack_of_memory("Beside the weights, the activations do not fit", precision, device):
        if template is None:
            pieces = continuation(writer, args.prompt, args.max_tokens, stop_at_end=not args.ignore_end)
            show(chain([args.prompt], pieces))
        elif args.prompt is None:
            talk(Conversation(writer, template, args.system), args.max_tokens, template.has_turns)
        else:
            show_reply(Conversation(writer, template, args.system), args.prompt, args.max_tokens)


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = ShortErrors(prog="infctx generate", description="Continue a text or chat, printing as it is written.")
    parser.add_argument("model", help="a model or a checkpoint")
    parser.add_argument("--prompt", help="the text to continue; with --chat, the one message to answer")
    parser.add_argument(
        "--chat",
        action="store_true",
        help="answer in the template that training used; without --prompt, each line of input is a message",
    )
    parser.add_argument("--system", help="with --chat, standing instructions for the model")
    parser.add_argument(
        "-c",
        "--config",
        action="append",
        default=[],
        help="take the template and the tokenizer from this training config, not from the model's record",
    )
    parser.add_argument(
        "--max_tokens",
        "--max-tokens",
        type=number(int, 0),
        help=f"at most this many ({_TEXT_TOKENS}, or {_REPLY_TOKENS} for each reply in a chat)",
    )
    parser.add_argument(
        "--temperature", type=number(float, 0), default=1.0, help="0 always takes the likeliest token (1)"
    )
    parser.add_argument(
        "--top_p",
        "--top-p",
        type=number(float, 0, 1),
        default=0.7,
        help="draw from the likeliest tokens that together have this probability (0.7)",
    )
    parser.add_argument("--seed", type=SEED, help="for the same text every time")
    parser.add_argument(
        "--tokenizer",
        help="neox, world, bytes, an RWKV vocabulary file, or a Hugging Face name or path; by default training's, or"
        " else the vocabulary's size decides",
    )
    add_mismatch_flag(parser, "tokenizer, base_model")
    parser.add_argument("--state", help="a file from `export --format state` to start from")
    parser.add_argument("--base", help="the model that a LoRA or state-tuning run started from, if it has moved")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1, ...; by default a GPU if there is one")
    parser.add_argument(
        "--precision",
        choices=LIGHTNING_NAMES,
        help="by default bf16 on a GPU, 16 on one without bf16, and 32 on a CPU; 16 bits take half the memory",
    )
    parser.add_argument("--ignore_end", "--ignore-end", action="store_true", help="go on past the end of a document")
    args = parser.parse_args(arguments)

    if args.prompt is None and not args.chat:
        raise UserError("Give the text to continue as --prompt, or add --chat for a conversation.")
    if args.system is not None and not args.chat:
        raise UserError("--system is a part of a chat's template. Add --chat, or put that text in --prompt.")
    if args.chat and args.ignore_end:
        raise UserError("--ignore_end does not go with --chat, where each reply must end. Remove one.")
    if args.chat and args.prompt is not None and not args.prompt.strip():
        raise UserError("--prompt is empty. Give a message to answer, or leave the flag out for a conversation.")
    for flag in ("prompt", "system"):
        if any("\ud800" <= character <= "\udfff" for character in getattr(args, flag) or ""):
            raise UserError(f"--{flag} is not text in UTF-8. Convert it, with iconv for example.")
    if args.max_tokens is None:
        args.max_tokens = _REPLY_TOKENS if args.chat else _TEXT_TOKENS
    return args
