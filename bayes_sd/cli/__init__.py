"""The `bayes-sd` command. Command modules import their heavy parts inside the command, to keep help fast."""

import atexit
import gc
import warnings
from importlib import import_module
from typing import Any

import click

from bayes_sd import __version__
from bayes_sd.errors import BayesSDWarning, InputError

# Command name -> module of this package that defines it as `command`.
_COMMANDS = {
    "demo": "demo",
    "fit": "fit",
    "summary": "summary",
    "predict": "predict",
    "recommend": "recommend",
    "plan": "plan",
    "compare": "compare",
    "plot": "plot",
    "report": "report",
    "next": "next_",
    "validate": "validate",
    "import": "import_",
    "measure": "measure",
    "data": "data",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(f"bayes_sd.cli.{_COMMANDS[cmd_name]}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        # By default the collector walks all of pandas again and again during imports, and at exit.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
        with warnings.catch_warnings():
            warnings.simplefilter("default", BayesSDWarning)
            warnings.showwarning = lambda message, *_, **__: click.echo(f"warning: {message}", err=True)
            try:
                return super().invoke(ctx)
            except InputError as error:
                click.echo(f"error: {error}", err=True)
                ctx.exit(2)
            except KeyboardInterrupt:
                click.echo("\ninterrupted: no existing file was damaged", err=True)
                ctx.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Plan speculative decoding on vLLM from a few benchmark runs, with honest probabilities."""
