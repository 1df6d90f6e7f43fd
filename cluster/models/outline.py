"""Lists a local folder as it would be if it were whole, so that a model can be planned before it is copied.

Such a folder may hold only the index of the shards, or only the header of each file. Both state the full size.
"""

import json
import math
from dataclasses import replace
from pathlib import Path

from cluster.common.errors import SlotbookError
from cluster.common.units import MIB
from cluster.models.gguf_header import read_tensors_bytes
from cluster.models.listing import INDEX, FileListing, ModelFile, list_folder

_LONGEST_HEADER_BYTES = 100 * MIB


def list_outline(folder: Path) -> FileListing:
    """Gives each weights file the size that it states, and adds the shards that only the index names."""
    listing = list_folder(folder)
    files, shards = {file.name: file for file in listing.files}, listing.shards
    try:
        for name, file in files.items():
            if name.endswith((".gguf", ".safetensors")):
                files[name] = replace(file, size=max(file.size, _stated_bytes(folder / name)))
        if (name := INDEX) in files:
            total = int(json.loads((folder / name).read_bytes()).get("metadata", {}).get("total_size", 0))
            if not files.keys() >= set(shards) or sum(files[shard].size for shard in shards) < total / 2:
                files |= {shard: ModelFile(shard, math.ceil(total / len(shards))) for shard in shards if total}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise SlotbookError(f"{folder / name} cannot be read: {error}. Copy it again.") from error
    return replace(listing, files=tuple(files.values()))


def _stated_bytes(path: Path) -> int:
    with path.open("rb") as file:
        if path.suffix == ".gguf":
            return read_tensors_bytes(iter(lambda: file.read(MIB), b""))
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length)) if 0 < length <= _LONGEST_HEADER_BYTES else {}
    return int(max((tensor["data_offsets"][1] for tensor in header.values() if "data_offsets" in tensor), default=0))
