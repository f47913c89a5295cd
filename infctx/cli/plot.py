"""The `infctx plot` command."""

from infctx.cli.parser import ShortErrors, number
from infctx.console import counted
from infctx.errors import UserError


def plot(arguments: list[str]) -> None:
    parser = ShortErrors(
        prog="infctx plot",
        description="Plot the loss, validation loss, learning rate, gradient norm and speed of runs, finished or not.",
    )
    add, steps = parser.add_argument, number(int, 0)
    add("runs", nargs="+", metavar="RUN", help="a run_name, a directory with logs in or below it, or a metrics.csv")
    add("-o", "--output", default="infctx-plot.png", help="a .png, .svg, .pdf or .jpg; by default infctx-plot.png")
    add("--x", choices=["steps", "tokens"], default="steps", help="steps (default), or tokens to compare batch sizes")
    add("--smooth", type=steps, metavar="STEPS", help="the moving average's width; 1 is off, the default 1/30 of a run")
    add("--from_step", type=steps, default=0, metavar="STEP", help="leave out the earlier, steeper steps")
    add("--label", action="append", help="a run's name in the legend; give it once for each run")
    add("--join", action="store_true", help="plot all the logs as one run, in the order given")
    args = parser.parse_args(arguments)

    from infctx.figures import check_plot_path, save_figure
    from infctx.plot.draw import View, draw
    from infctx.plot.logs import TOKENS
    from infctx.plot.runs import describe, find_runs, names_of

    output = check_plot_path(args.output)
    runs = find_runs(args.runs, args.join)
    names = names_of(runs)
    if args.label and len(args.label) != len(runs):
        given, found = counted(len(args.label), "time"), counted(len(runs), "run")
        raise UserError(f"--label is given {given} for {found}: {str(names)[1:-1]}.")
    if args.from_step > (end := max(run.logs[-1].last_step for run in runs)):
        raise UserError(f"--from_step is {args.from_step:,}, but the logs end at step {end:,}. Lower it.")
    for run, name in zip(runs, names, strict=True):
        if args.x == "tokens" and not len(run.curves[TOKENS]):
            raise UserError(f"The logs of {name!r} have no {TOKENS}. Leave out --x tokens.")

    labels = args.label or names
    save_figure(draw(runs, labels, View(args.x == "tokens", args.smooth, args.from_step)), output)
    for run, label in zip(runs, labels, strict=True):
        print(*describe(run, label), sep="\n")
    print(f"Wrote {output}.")
