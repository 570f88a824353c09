"""`planekeeper completion`."""

import click
from click.shell_completion import get_completion_class


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(ctx: click.Context, shell: str) -> None:
    """Print a script that completes commands, flags and policy names.

    \b
    bash   source <(planekeeper completion bash)
    zsh    source <(planekeeper completion zsh)
    fish   planekeeper completion fish | source
    """
    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(ctx.find_root().command, {}, "planekeeper", "_PLANEKEEPER_COMPLETE").source())
