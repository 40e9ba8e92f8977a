"""Converts an episode into the JSON that the page's episode browser shows."""

from typing import Any

from autocompact.analysis.behaviour import moments
from autocompact.annotation.select import Kept, sift
from autocompact.config import ConversationConfig
from autocompact.episode import Compaction, Episode, Exchange, Message, Rewrite, split_turns
from autocompact.records.cost import Meter
from autocompact.records.segments import split_exchanges

type View = dict[str, Any]


def episode_view(episode: Episode, config: ConversationConfig) -> View:
    """Return an episode as plain data, which page/episode.js draws.

    `flow` holds its messages and compactions in their order. Each reply carries its `turn` number.
    """
    turns = {exchange.reply: number for number, exchange in enumerate(episode.exchanges, 1)}
    marks = _marks(episode, config)
    following: dict[Message, list[View]] = {}
    seen: set[Message] = set()
    # Hide a compressor's request, which repeats the history. Hide the messages that a compaction
    # adds too, because they are shown as part of that compaction.
    compressions = (e.call for e in episode.exchanges if e.call.purpose == "compress")
    hidden = {message for call in compressions for message in episode.resolve(call.context)}
    for rewrite in episode.rewrites:
        seen.update(rewrite.before)
        new = [message for message in rewrite.after if message not in seen]
        hidden.update(new)
        latest = rewrite.before[-1], episode.exchanges[rewrite.calls - 1].reply
        place = max(latest, key=lambda message: episode.number(message) or 0)
        following.setdefault(place, []).append(_rewrite(rewrite, new, turns))
    flow: list[View] = []
    for message in episode.messages:
        flow += [] if message in hidden else [_message(message) | marks.get(message, {})]
        flow += following.get(message, [])
    grade = episode.grade
    return {
        "flow": flow,
        "limit": config.context.force_at or config.context.window,
        "patch": episode.patch.decode(errors="replace"),
        "grade": grade
        and {key: getattr(grade, key) for key in ("output", "failed", "ignored", "reason")},
        "left_out": () if episode.is_unreadable else episode.left_out,
        "failures": episode.failures,
    }


def _message(message: Message) -> View:
    view: View = {"role": message.role, "author": message.author, "text": message.content}
    if message.reasoning:
        view["reasoning"] = message.reasoning
    if message.calls:
        view["calls"] = [{"name": call.name, "arguments": call.arguments} for call in message.calls]
    return view


def _marks(episode: Episode, config: ConversationConfig) -> dict[Message, View]:
    """Return the details to show with each reply, such as its turn, its tokens and its cost."""
    meter, course = Meter(episode, config), moments(episode.exchanges)
    opens = {segment[0].reply for segment in split_exchanges(episode)}
    sifted = sift(episode) if any(exchange.review for exchange in episode.exchanges) else ()
    taught = {e.reply for found in sifted if isinstance(found, Kept) for e in found.trained}
    marks: dict[Message, View] = {}
    for done, (exchange, usage) in enumerate(zip(episode.exchanges, meter.usages, strict=True)):
        if exchange.review and exchange.review.correction is not None:
            proposal = episode.messages[exchange.call.reply]
            marks[proposal] = {"note": f"Discarded by the judge: {exchange.review.reason}"}
        marks[exchange.reply] = {
            "turn": done + 1,
            "purpose": exchange.call.purpose,
            "phase": course[done + 1].phase,
            "input": usage.input,
            "cached": usage.cached,
            "output": usage.output if exchange.reply.ids is None else len(exchange.reply.ids),
            "spent": meter.spent[done + 1],
            "opens": exchange.reply in opens,
            "taught": exchange.reply in taught,
            "note": _note(exchange),
        }
    return marks


def _note(exchange: Exchange) -> str | None:
    """Return a remark on a reply that was off track, a probe or a rejected summary."""
    if exchange.review and exchange.review.off_track:
        return f"Off track: {exchange.review.reason}"
    if exchange.verdict:
        return f"Verdict: {exchange.verdict}. The probe leaves no trace in the context."
    rejected = isinstance(exchange.result, Compaction) and not exchange.result.accepted
    return "This is no summary, so the history stayed." if rejected else None


def _rewrite(rewrite: Rewrite, new: list[Message], turns: dict[Message, int]) -> View:
    """Return the view of a compaction: the turns that it kept, shortened and dropped."""
    after, done = set(rewrite.after), rewrite.compaction
    fates: dict[str, list[int]] = {"kept": [], "shortened": [], "dropped": []}
    for reply, *rest in split_turns(rewrite.before)[1]:
        whole = after.issuperset(message for message in rest if message.role == "tool")
        fate = "dropped" if reply not in after else "kept" if whole else "shortened"
        fates[fate] += [turns[reply]] if reply in turns else []
    return fates | {
        "trigger": done.trigger,
        "before": done.tokens_before,
        "after": done.tokens_after,
        "added": [message.content for message in new],
    }
