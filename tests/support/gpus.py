"""A stand-in for nvidia-smi, which answers the two queries that we make in the real tool's documented format."""

import uuid

from tests.support.accounts import add_program

SCRIPT = """
here=$(dirname "$0")
[ ! -e "$here/error" ] || { cat "$here/error"; exit 18; }
[ ! -e "$here/hangs" ] || { echo >>"$here/hangs"; exec sleep 600; }
case "$*" in
  "--query-gpu=index,uuid --format=csv,noheader") cat "$here/cards"; [ ! -e "$here/warns" ] || exit 14 ;;
  "--query-compute-apps=gpu_uuid,pid --format=csv,noheader") cat "$here/apps" ;;
  *) echo "Invalid combination of input arguments. Please run 'nvidia-smi -h' for help."; exit 2 ;;
esac
"""


class NvidiaSmi:
    """Its cards are new, so tests that run at the same time never lease each other's."""

    def __init__(self, folder, count):
        self._folder = folder
        self.uuids = [f"GPU-{uuid.uuid4()}" for _ in range(count)]
        (folder / "cards").write_text("".join(f"{number}, {name}\n" for number, name in enumerate(self.uuids)))
        self.run_foreign_processes_on()
        add_program(folder, "nvidia-smi", SCRIPT)

    def run_foreign_processes_on(self, *numbers):
        (self._folder / "apps").write_text("".join(f"{self.uuids[number]}, 4242\n" for number in numbers))

    def fail(self, message):
        (self._folder / "error").write_text(message)

    def lose_card_0_and_warn(self):
        rows = (self._folder / "cards").read_text().replace(self.uuids[0], "[Unknown Error]")
        (self._folder / "cards").write_text(f"{rows}WARNING: infoROM is corrupted at gpu 0000:B3:00.0\n")
        (self._folder / "warns").touch()

    def hang(self):
        """Returns a file that gets a line for each call."""
        (self._folder / "hangs").touch()
        return self._folder / "hangs"
