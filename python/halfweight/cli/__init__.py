"""The `halfweight` command."""

import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from halfweight import __version__
from halfweight.cli import distill, evaluate, generate, inspect, pack, prune, quantize, serve, tune
from halfweight.cli.bench import attention, decode, linear, step
from halfweight.cli.bench import serve as bench_serve
from halfweight.cli.display import escaping_output, say
from halfweight.cli.options import with_option_groups
from halfweight.cli.vllm_flags import ServeCommand

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
_COMMANDS = generate.generate, generate.chat, distill.distill, prune.prune, quantize.quantize
for command in (*_COMMANDS, pack.pack, pack.unpack, inspect.inspect, tune.tune):
    app.command()(with_option_groups(command))
app.command(cls=ServeCommand)(with_option_groups(serve.serve))
app.command("eval")(with_option_groups(evaluate.evaluate))

_bench = typer.Typer(help="Time halfweight beside a dense baseline and the memory floor.", rich_markup_mode=None)
for benchmark in (linear.linear, attention.attention, decode.decode, step.step, bench_serve.serve):
    _bench.command()(with_option_groups(benchmark))
app.add_typer(_bench, name="bench")


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """Prune, quantize, pack and run Hugging Face language models."""
    if version or context.invoked_subcommand is None:
        print(f"halfweight {__version__}" if version else context.get_help())
        raise typer.Exit


def run(arguments: Sequence[str]) -> int:
    """Runs a command line and returns its exit status. An error is one line on standard error."""
    try:
        with escaping_output():
            return app(list(arguments), prog_name="halfweight", standalone_mode=False) or 0
    except typer.Abort:
        return 130
    except MemoryError:
        say("error: out of memory: free some, or use a smaller model")
    except Exception as error:
        # A usage error. Versions of typer take its class from different packages.
        if hasattr(error, "format_message"):
            say(f"error: {error.format_message()} (see --help)")
            return 2
        if not isinstance(error, RuntimeError | OSError):
            raise
        say(f"error: {error}")
    return 1


def main() -> NoReturn:
    # The Hub client reads these when it is imported.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model can write any character, whatever the locale.
    sys.exit(run(sys.argv[1:]))
