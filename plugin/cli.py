"""The `lyapcert` program. Each module of `lyapcert.commands` holds the command of its name."""

import pkgutil
from importlib import import_module

import click

from lyapcert import commands
from lyapcert.console import Program


class _Commands(Program):
    def list_commands(self, ctx: click.Context) -> list[str]:
        modules = pkgutil.iter_modules(commands.__path__)
        return sorted(module.name for module in modules if not module.name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        return getattr(import_module(f"{commands.__name__}.{cmd_name}"), cmd_name)


@click.group("lyapcert", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="lyapcert")
def main() -> None:
    """Prove, refute, repair and synthesize neural Lyapunov functions.

    Exit status: 0 proved, 1 refuted, 2 bad input, 3 unknown, 4 crashed.
    """
