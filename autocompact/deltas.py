"""A patch as its difference from the one before, so that a journal grows only with the changes."""

from compression import zstd
from compression.zstd import CompressionParameter, ZstdDict

WORTH_BYTES = 4096  # After a smaller patch, the next one is stored whole.
_OPTIONS: dict[int, int] = {
    CompressionParameter.window_log: 27,  # It spans two patches of the largest size.
    CompressionParameter.enable_long_distance_matching: 1,
}


def delta_between(before: bytes, after: bytes) -> bytes:
    return zstd.compress(after, options=_OPTIONS, zstd_dict=ZstdDict(before, is_raw=True).as_prefix)


def with_delta(before: bytes, delta: bytes) -> bytes:
    return zstd.decompress(delta, ZstdDict(before, is_raw=True).as_prefix)
