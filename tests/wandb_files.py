"""Reads the files of an offline W&B run."""

import json
import struct


def wandb_history(path):
    """W&B's file is a LevelDB log: 32 KiB blocks of fragments, each with a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pending, rows = path.read_bytes(), 7, b"", []
    while place < len(data):
        length, kind = struct.unpack_from("<HB", data, place + 4)
        pending += data[place + 7 : place + 7 + length]
        place += 7 + length
        place += -place % 32768 if -place % 32768 < 7 else 0
        if kind in (1, 4):
            items, pending = Record.FromString(pending).history.item, b""
            rows.append({i.key or i.nested_key[0]: json.loads(i.value_json) for i in items})
    return list(filter(None, rows))
