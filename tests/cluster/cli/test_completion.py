"""Completion works once it is installed into a real bash."""

from tests.support.builders import gpu, model
from tests.support.server import SLOTBOOK
from tests.support.standalone import Standalone
from tests.support.terminal import Terminal


def test_bash_completes_commands_flags_and_the_servers_names(paths, tmp_path):
    def completes(typed, line):
        bash.type(f"\x15\x0c{typed}\t")  # The line and the screen are cleared first.
        bash.until(lambda shown: shown.strip() == f"> {line}")

    (tmp_path / ".bashrc").write_text(f"PS1='> '; PATH={SLOTBOOK.parent}:$PATH")
    devices = [gpu("gpu-a", node="rack-1"), gpu("gpu-$(id)", node="rack-1")]
    with (
        Standalone(paths, devices, models=[model("team/coder", min_replicas=0)]) as server,
        Terminal(["bash", "--noprofile", "-i"], server.env() | {"HOME": str(tmp_path)}) as bash,
    ):
        bash.type("slotbook --install-completion && source ~/.bashrc && echo $((6 * 7))\n")
        bash.shows("bash completion installed", "\n42\n")
        completes("slotbook avai", "slotbook availability")
        completes("slotbook book m --tok", "slotbook book m --tokens-per-s")
        completes("slotbook book m --overflow w", "slotbook book m --overflow wait")
        completes("slotbook book m --repeat d", "slotbook book m --repeat daily")
        completes("slotbook model load t", "slotbook model load team/coder")
        completes("slotbook device clear g", "slotbook device clear gpu-a")  # The other name would run as a command.

        tenant = server.tenant()
        ended = tenant.cancel(tenant.ask_to_book("team/coder").json())["id"]
        bash.type(f"\x15export SLOTBOOK_KEY={tenant.key}\n")
        completes("slotbook book t", "slotbook book team/coder")
        completes("slotbook statement b", f"slotbook statement {ended}")
        server.stop()
        completes("slotbook drain rack\t --un", "slotbook drain rack --undo")
