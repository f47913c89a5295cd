"""`infctx generate`"""

from infctx.cli.parser import SEED, ShortErrors, number


def generate(arguments: list[str]) -> None:
    parser = ShortErrors(prog="infctx generate", description="Continue a text, printing it as it is written.")
    parser.add_argument("model", help="a .pth file or a checkpoint")
    parser.add_argument("--prompt", required=True, help="the text to continue")
    parser.add_argument(
        "--max_tokens", "--max-tokens", type=number(int, 0), default=200, help="at most this many (200)"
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
        help="neox, world, bytes, or a Hugging Face name or path; by default the vocabulary's size decides",
    )
    parser.add_argument("--state", help="a file from `export --format state` to start from")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1, ...; by default a GPU if there is one")
    parser.add_argument("--ignore_end", "--ignore-end", action="store_true", help="go on past the end of a document")
    args = parser.parse_args(arguments)

    from infctx.generate import generate_text, pick_device
    from infctx.tokenizer import default_tokenizer, load_tokenizer
    from infctx.weights.load import load_model

    model = load_model(args.model, device=pick_device(args.device), state=args.state)
    tokenizer = load_tokenizer(args.tokenizer or default_tokenizer(model.spec.vocab_size))
    pieces = generate_text(
        model,
        tokenizer,
        args.prompt,
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        top_p=args.top_p,
        seed=args.seed,
        stop_at_end=not args.ignore_end,
    )
    print(args.prompt, end="", flush=True)
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
