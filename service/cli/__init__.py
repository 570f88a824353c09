"""The `planekeeper` command. Each subcommand is the `command` of the module that bears its name."""

import importlib

import click

# Listed here so that `--help` imports none of them.
_COMMANDS = {
    "run": "Run the controllers.",
    "crds": "Print the EncryptionPolicy CRD.",
    "status": "Show the fleet, or one rotation.",
    "plan": "Check a policy and show what it would do.",
    "rotate": "Start a rotation.",
    "approve": "Let a held rotation go on.",
    "audit": "Count what etcd holds, by resource and key.",
    "keyring": "Back up or restore a keyring.",
    "completion": "Print the completion script for a shell.",
    "sandbox": "Run real control planes on this machine.",
    "demo": "Rotate a real control plane's key under live traffic.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="planekeeper")
def main() -> None:
    """Rotates the etcd encryption keys of Kubernetes control planes that run as pods."""
