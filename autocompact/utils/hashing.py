"""Hashes that are the same in every process."""

import hashlib

import msgspec


def digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, order="deterministic")).hexdigest()[:32]


def derive_seed(*parts: object) -> int:
    """A seed that leaves room to be offset within the signed 64 bits that vLLM accepts."""
    return int(digest(*parts)[:15], 16)
