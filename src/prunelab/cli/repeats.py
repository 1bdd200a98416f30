"""Refuse a flag that is given twice. The parser would keep the last value and drop the first in silence."""

from typing import Any

from typer.core import TyperGroup

from prunelab.errors import InputError


class Commands(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, own_args = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:  # which is set while the shell completes a word
            _refuse_repeats(command, ctx, own_args)
        return name, command, own_args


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
