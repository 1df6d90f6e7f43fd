"""The commands `reload`, `certificate` and `provider-key`, for the configuration and its secrets."""

import getpass
import json
import sys
from functools import partial
from typing import Annotated, Any

import typer

from cluster.cli.client import Client
from cluster.cli.confirm import Confirm, DryRun, preview_and_apply
from cluster.cli.output import AsJson, local_time, say, show_json, show_table
from cluster.common.errors import SlotbookError

provider_key = typer.Typer(help="The keys that Slotbook sends to providers. A stored key is never shown again.")

KeyName = Annotated[str, typer.Argument(help="As in a provider's api_key_env, such as OPENAI_API_KEY.")]
_MOST_KEY_BYTES = 16 * 1024


def reload(dry_run: DryRun = False, confirm: Confirm = None, as_json: AsJson = False) -> None:
    """Apply the changes to the server's configuration file, without a restart.

    $ slotbook reload --dry-run
    $ slotbook reload
    """
    post = partial(Client().post, "config", "reload")
    done = preview_and_apply(partial(post, "preview"), _describe_reload, post, dry_run, confirm, as_json)
    waiting = ", ".join(change["key"] for change in done["needs_restart"])
    show_json(done) if as_json else say(f"Reloaded{f', except for {waiting}' if waiting else ''}.")


def certificate(as_json: AsJson = False) -> None:
    """Print the TLS certificate that Slotbook made, for clients to trust. It holds no secret.

    $ slotbook certificate
    """
    tls = Client().get("tls")
    show_json(tls) if as_json else say(tls["certificate"].rstrip())


@provider_key.callback(invoke_without_command=True)
def list_by_default(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        list_keys(as_json)


@provider_key.command("list")
def list_keys(as_json: AsJson = False) -> None:
    """List the keys' names, where each comes from, and the models that use it.

    $ slotbook provider-key list
    """
    keys = Client().get_all("provider-keys")
    rows = ((k["name"], k["source"], k["set_at"] and local_time(k["set_at"]), ", ".join(k["models"])) for k in keys)
    show_json({"data": keys}) if as_json else show_table(("name", "from", "set", "models"), rows, empty="No keys.")


@provider_key.command("set")
def set_key(name: KeyName, dry_run: DryRun = False, confirm: Confirm = None, as_json: AsJson = False) -> None:
    """Add or rotate a key, once its providers accept it.

    The key is asked for, or read from standard input, so that it stays out of the shell's history.

    $ slotbook provider-key set OPENAI_API_KEY
    $ cat key.txt | slotbook provider-key set OPENAI_API_KEY
    """
    post = partial(Client().post, "provider-keys", name, key=_read_key())
    stored = preview_and_apply(partial(post, "preview"), _describe_key, post, dry_run, confirm, as_json)
    show_json(stored) if as_json else say(f"Stored {name}.")


@provider_key.command()
def remove(name: KeyName, as_json: AsJson = False) -> None:
    """Remove a stored key, so that the variable of that name applies again.

    $ slotbook provider-key remove OPENAI_API_KEY
    """
    Client().delete("provider-keys", name)
    show_json({"name": name, "removed": True}) if as_json else say(f"Removed {name}.")


def _read_key() -> str:
    key = (
        getpass.getpass("Key: ")
        if sys.stdin.isatty()
        else sys.stdin.buffer.read(_MOST_KEY_BYTES).decode("utf-8-sig", "replace")
    )
    if not key.strip():
        raise SlotbookError("No key was given. Type it when asked, or send it to standard input.")
    return key.strip()


def _describe_key(preview: Any) -> str:
    replaced = {"stored": " in place of the stored one", "environment": " in place of the environment's", "missing": ""}
    use = f"The providers of {', '.join(preview['models'])} get this key{replaced[preview['source']]}."
    unused = f"No provider has api_key_env: {preview['name']} yet."
    return "\n".join(filter(None, (use if preview["models"] else unused, preview["warning"])))


def _describe_reload(preview: Any) -> str:
    def lines(changes: list[Any]) -> list[str]:
        return [f"  {change['key']}: {shown(change['old'])} -> {shown(change['new'])}" for change in changes]

    def shown(value: object) -> str:
        return "not set" if value is None else value if isinstance(value, str) else json.dumps(value)

    text = [
        f"Reloading {preview['file']} changes{':' if preview['changes'] else ' nothing.'}",
        *lines(preview["changes"]),
    ]
    if preview["restarts_engines"]:
        text.append(f"The engines of {', '.join(preview['restarts_engines'])} restart, each once it is not in use.")
    if preview["needs_restart"]:
        text += [
            "These keep their old values until you restart `up` or deploy again:",
            *lines(preview["needs_restart"]),
        ]
    return "\n".join(text)
