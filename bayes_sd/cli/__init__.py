"""The `bayes-sd` command. Command modules import their heavy parts inside the command, to keep help fast."""

import atexit
import errno
import gc
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import Any

import click

from bayes_sd import __version__
from bayes_sd.errors import BayesSDWarning, InputError

# Each is the `command` of the module with its name, or with an underscore added where Python has that name.
_COMMANDS = (
    *("demo", "fit", "summary", "predict", "recommend", "plan", "compare", "plot", "report", "next"),
    *("validate", "import", "measure", "data"),
)
# A full disk, a quota, a limit on a file's size, and a terminal that has gone.
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


class _Terminated(KeyboardInterrupt):
    pass


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """SIGTERM would otherwise end the process at once, and leave a half-written file or a client running."""

    def terminate(*_: object) -> None:
        raise _Terminated

    with ExitStack() as stack:
        with suppress(ValueError):  # only the main thread may handle signals
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, terminate))
        yield


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = f"{cmd_name}_" if cmd_name in ("next", "import") else cmd_name
        command: click.Command = import_module(f"bayes_sd.cli.{module}").command
        return command

    def main(self, *args: Any, **options: Any) -> Any:
        try:
            return super().main(*args, **options)
        except OSError as error:
            if error.errno not in _CANNOT_WRITE:
                raise
            with suppress(OSError):
                click.echo(f"error: cannot write the output: {error.strerror}", err=True)
            # Python would try the unwritten rest again as it exits, and complain.
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError):
                    stream.close()
            sys.exit(2)

    def invoke(self, ctx: click.Context) -> Any:
        # By default the collector walks all of pandas again and again during imports, and at exit.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
        with warnings.catch_warnings(), _termination_as_interrupt():
            warnings.simplefilter("default", BayesSDWarning)
            say_once = cache(lambda text: click.echo(f"warning: {text}", err=True))
            warnings.showwarning = lambda message, *_, **__: say_once(str(message))
            try:
                return super().invoke(ctx)
            except InputError as error:
                click.echo(f"error: {error}", err=True)
                ctx.exit(2)
            except KeyboardInterrupt as interrupt:
                click.echo("\ninterrupted: no existing file was damaged", err=True)
                ctx.exit(128 + (signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Plan speculative decoding on vLLM from a few benchmark runs, with honest probabilities."""
