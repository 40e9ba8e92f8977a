"""Hashes that are the same in every process."""

import hashlib

import msgspec


def digest(*parts: object) -> str:
    """Return a hash, in 32 hexadecimal digits, of values that can be encoded as JSON."""
    return hashlib.sha256(msgspec.json.encode(parts, order="deterministic")).hexdigest()[:32]


def derive_seed(*parts: object) -> int:
    """Return a seed that depends on these values alone.

    It has 60 bits, so an offset can be added within the signed 64 bits that vLLM accepts.
    """
    return int(digest(*parts)[:15], 16)
