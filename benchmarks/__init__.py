"""Each module has `CASES`, and `measure`, which gives a line for each case that it is asked for."""

from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
type Line = dict[str, Any]


def line(case: str, ours: float, peer: float, **more: object) -> Line:
    """For seconds, or anything else of which less is better."""
    figures = {"ours": ours, "peer": peer, "ratio": peer / ours, **more}
    rounded = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in figures.items()}
    return {"case": case, **rounded}
