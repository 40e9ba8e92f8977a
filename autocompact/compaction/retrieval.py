"""Retrieval: the context keeps the last turn, and the earlier ones that are most like it."""

from typing import Any

from autocompact.compaction.base import State, Strategy, as_text, joined
from autocompact.compaction.side_models import loaded, with_model
from autocompact.config import ContextConfig
from autocompact.episode import Message


class Retrieval(Strategy):
    """Chooses earlier turns by the similarity of their embeddings to the last turn's."""

    needs = {"sentence_transformers": "retrieval"}

    def __init__(self, config: ContextConfig) -> None:
        super().__init__(config)
        self._vectors: list[Any] = []  # One for each turn of the history.

    def load(self) -> None:
        """Load the embedding model."""
        loaded(_load, self.config.embedding_model)

    async def after_step(self, state: State) -> list[Message] | None:
        """Return the opening, the most similar turns in their order, and the last turn."""
        *earlier, last = state.history
        if len(earlier) <= self.config.retrieved_turns:
            return None
        texts = [as_text(turn) for turn in state.history[len(self._vectors) :]]
        # One at a time, so that a vector does not depend on what it was padded beside.
        options = {"batch_size": 1, "normalize_embeddings": True, "show_progress_bar": False}
        self._vectors += await with_model(
            _load, self.config.embedding_model, lambda model: [*model.encode(texts, **options)]
        )
        ranked = sorted(
            range(len(earlier)), key=lambda n: (self._vectors[n] @ self._vectors[-1], n)
        )
        chosen = sorted(ranked[-self.config.retrieved_turns :])
        return joined(state.opening, [*(earlier[number] for number in chosen), last])


def _load(name: str) -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device="cpu")  # The GPUs are the policy's.
