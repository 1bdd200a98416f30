"""The `prunelab` command."""

import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from prunelab.cli import launched, machine, managing, starting
from prunelab.cli.options import RunsDir
from prunelab.cli.output import BAD_INPUT, say
from prunelab.errors import InputError
from prunelab.runs.folder import runs_dir


class CommandGroup(TyperGroup):
    """Commands that refuse a repeated flag. The parser would keep the last value and drop the first in silence."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, command_args = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:  # That is set while the shell completes a word.
            _refuse_repeats(command, ctx, command_args)
        return name, command, command_args


def _refuse_repeats(command: Any, parent: Any, args: list[str]) -> None:
    context = command.context_class(command, parent=parent, info_name=command.name)
    _, _, options = command.make_parser(context).parse_args(list(args))
    for option in dict.fromkeys(options):
        if options.count(option) < 2 or option.multiple:
            continue
        if not option.is_flag:
            raise InputError(f"{option.opts[0]} is given more than once. Give it once; a list of values takes commas.")
        if option.secondary_opts and option.opts[0] in args and option.secondary_opts[0] in args:
            raise InputError(f"{option.opts[0]} and {option.secondary_opts[0]} are both given. Keep one.")


# Tracebacks show no locals, since those may hold a token.
app = typer.Typer(
    cls=CommandGroup, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)
for commands in (starting, managing, machine):
    commands.register(app)


@app.callback(invoke_without_command=True)
def bench(
    context: typer.Context,
    root: RunsDir = None,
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
        os.environ.setdefault("TEXTUAL_FPS", "240")  # A key's effect waits for the next frame, and a new tab for two.
        from prunelab_tui.app import Bench
        from prunelab_tui.keys import collect_only_young

        collect_only_young()
        Bench(runs_dir(root)).run()


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # Not every terminal can show a Δ.
    with launched.speaking_once():
        try:
            app(prog_name="prunelab")
        except InputError as error:
            say(f"Error: {error}", "red")
            sys.exit(BAD_INPUT)
