"""`adapter`: the LoRA adapters that a bundle applies at run time."""

from pathlib import Path

import click

from dsa_edge.backends.memory import megabytes
from dsa_edge.bundle.adapters import ADAPTERS, adapter_faults, open_adapter
from dsa_edge.bundle.store import Bundle, open_bundle
from dsa_edge.cli.console import ConsoleProgress, print_json, print_table
from dsa_edge.cli.options import PATH, as_json
from dsa_edge.errors import DsaEdgeError, require


@click.group()
def adapter() -> None:
    """Keep several LoRA fine-tunes in one bundle, for a request to choose among."""


@adapter.command()
@click.argument("bundle", type=PATH)
@click.argument("name")
@click.argument("folder")
@click.option("--base", metavar="MODEL", help="The checkpoint that it was trained on, in place of the one it names.")
@click.option("--replace", is_flag=True, help="Overwrite an adapter of that name.")
@as_json
def add(bundle: Path, name: str, folder: str, base: str | None, replace: bool, as_json: bool) -> None:
    """Store in BUNDLE, as NAME, the PEFT LoRA that is in FOLDER or has that Hugging Face name."""
    require("export", "adapter add", "torch", "transformers")
    from dsa_edge.export.adapter import add_adapter

    opened = open_bundle(bundle)
    ADAPTERS.check_free(opened.path, name, replace)
    add_adapter(opened, name, folder, base, ConsoleProgress())
    _show(opened, [name], as_json)


@adapter.command("list")
@click.argument("bundle", type=PATH)
@as_json
def list_adapters(bundle: Path, as_json: bool) -> None:
    """Verify and list the adapters of BUNDLE."""
    opened = open_bundle(bundle)
    faults = adapter_faults(opened)
    sound = [name for name in ADAPTERS.names(opened.path) if name not in faults]
    if sound or not faults:
        _show(opened, sound, as_json)
    if faults:
        raise DsaEdgeError(" ".join(faults.values()))


@adapter.command()
@click.argument("bundle", type=PATH)
@click.argument("name")
def remove(bundle: Path, name: str) -> None:
    """Delete the adapter NAME from BUNDLE."""
    ADAPTERS.remove(bundle.expanduser(), name)


def _show(bundle: Bundle, names: list[str], as_json: bool) -> None:
    found = [open_adapter(bundle, name) for name in names]
    rows = [(one.name, record.origin, len(one.parts), one.nbytes) for record, one in found]
    if as_json:
        keys = "name", "origin", "projections", "bytes"
        print_json({"adapters": [dict(zip(keys, row, strict=True)) for row in rows]})
    elif rows:
        shown = [(name, origin, str(count), megabytes(size)) for name, origin, count, size in rows]
        print_table(shown, ("Adapter", "From", "Projections", "Size"))
    else:
        click.echo("There are no adapters.")
