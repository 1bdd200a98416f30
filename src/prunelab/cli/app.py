"""The `prunelab` command."""

import os
import sys
from typing import Annotated

import typer

from prunelab.cli import doctor, fetching, machine, managing, series, starting
from prunelab.cli.options import RunsDir, root_of
from prunelab.cli.output import say
from prunelab.cli.repeats import Commands
from prunelab.cli.watching import BAD_INPUT
from prunelab.errors import InputError

# No locals in tracebacks: they may hold a token.
app = typer.Typer(
    cls=Commands, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)
for commands in (starting, fetching, managing, series, machine, doctor):
    commands.register(app)


@app.callback(invoke_without_command=True)
def bench(
    context: typer.Context,
    runs_dir: RunsDir = None,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Prune a neural network, and learn what is left. Without a command, open the bench."""
    if version:
        from importlib import metadata

        print(metadata.version("prunelab"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise InputError("The bench needs a terminal (`ssh -t`). For scripts, see `prunelab --help`.")
        os.environ.setdefault("TEXTUAL_FPS", "240")  # a key's effect waits for the next frame, and a new tab for two
        from prunelab_tui.app import Bench
        from prunelab_tui.garbage import collect_only_young

        collect_only_young()
        Bench(root_of(context, runs_dir)).run()


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # not every terminal can show a Δ
    try:
        app(prog_name="prunelab")
    except InputError as error:
        say(f"Error: {error}", "red")
        sys.exit(BAD_INPUT)
