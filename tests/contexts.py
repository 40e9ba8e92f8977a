"""Fills an episode's context, and checks that each context was well formed."""

from support import (
    bash,
)

from autocompact.episode import split_turns


def words(count):
    """A call whose output is so many tokens."""
    return bash(f"printf ' a%.0s' $(seq {count})")


def assert_sound(episode, script, window):
    assert all(len(r.prompt) + r.max_tokens <= window for r in script.requests)
    for exchange in episode.exchanges:
        opening, turns = split_turns(episode.resolve(exchange.call.context))
        assert opening[:2] == episode.messages[:2]
        assert all(message.role != "tool" for message in opening)
        for reply, *rest in turns:
            assert len(reply.calls) == sum(message.role == "tool" for message in rest)
