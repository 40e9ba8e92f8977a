"""The records: an episode is its journal, and its state is what the entries add up to."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from compression import zstd
from compression.zstd import CompressionParameter, ZstdDict
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

FORMAT_VERSION = 1
CUT_OFF = "Your reply was cut off at the token limit, so nothing ran. Write a shorter one."

# These are not `type` statements, so that `get_args` can list their members.
Outcome = Literal["resolved", "unresolved", "error"]
Purpose = Literal["action", "summary", "probe", "compress"]
ASIDES = ("probe", "compress")  # A strategy's own calls, whose replies are never acted on.
Trigger = Literal["model", "rubric", "rule", "forced"]  # A rule is a schedule, such as keep_last.
ProbeVerdict = Literal["compress", "continue", "unsupported", "unreadable"]
Finish = Literal["stop", "length"]
ReviewPoint = Literal["trigger", "summary", "continuation"]
Reason = Literal[
    "submitted",
    "step_limit",
    "token_limit",
    "time_limit",
    "cost_limit",
    "window_full",
    "compaction_loop",
    "sandbox_broken",
]
EVERYTHING = (".",)  # What a patch leaves out if the work tree cannot be read.
type Spans = list[tuple[int, int]]  # Half-open ranges of message numbers.
type ToolSchema = dict[str, Any]  # In OpenAI's form, which chat templates take too.


class Record(Struct, tag_field="entry", tag=str.lower, omit_defaults=True, frozen=True):
    pass


class Start(Record, frozen=True):
    format: int
    id: str
    task: str
    arm: str
    member: int  # The repeat, or the place in a GRPO group.
    seed: int
    tools: list[ToolSchema]
    vocabulary: str | None = None  # Names the tokenizer and template that the ids belong to.


class ToolCall(Struct, frozen=True):
    name: str
    arguments: dict[str, Any] = {}
    id: str = ""


class Message(Record, frozen=True, eq=False):
    """Messages compare by identity: two equal texts are still two messages."""

    role: Literal["system", "user", "assistant", "tool"]
    author: Literal["policy", "judge", "harness", "tool", "compressor"]
    content: str
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # The call that a tool message answers.
    problem: str | None = None  # Why a reply cannot be acted on.
    ids: list[int] | None = None  # A reply's tokens, exactly as they were sampled.
    logprobs: list[float] | None = None
    versions: list[int] | None = None  # The weights that sampled each token.
    reasoning: str = ""  # What the model thought first. It is never run, and is no summary.
    native: dict[str, Any] | None = None  # The reply as its provider sent it, to be sent back.

    def as_chat(self, spell: Callable[[dict[str, Any]], Any] = dict) -> dict[str, Any]:
        """In OpenAI's form. Templates want arguments as a mapping, and APIs as JSON text."""
        chat: dict[str, Any] = {"role": self.role, "content": self.content}
        for call in self.calls:
            function = {"name": call.name, "arguments": spell(call.arguments)}
            entry = {"id": call.id, "type": "function", "function": function}
            chat.setdefault("tool_calls", []).append(entry)
        if self.call_id is not None:
            chat["tool_call_id"] = self.call_id
        return chat


class Usage(Struct, frozen=True, omit_defaults=True):
    input: int
    output: int  # With the reasoning.
    cached: int | None = None  # As the endpoint reports it.
    reasoning: int = 0  # Of the output, where a provider may leave it out of the next prompt.


class Call(Record, frozen=True):
    """One request to the policy, or with the purpose `compress` to the compressor."""

    purpose: Purpose
    context: Spans
    reply: int
    finish: Finish
    usage: Usage
    seconds: float
    trigger: Trigger | None = None
    extends: bool = False  # The prompt is the last prompt and kept reply, then `prompt_ids`.
    prompt_ids: list[int] | None = None


class Review(Record, frozen=True):
    """The judge's ruling on the latest call. A correction discards that call's reply."""

    point: ReviewPoint
    reason: str
    correction: int | None = None
    off_track: bool = False


class Ruling(Record, frozen=True):
    """What a probe came to."""

    call: int
    verdict: ProbeVerdict


class View(Record, frozen=True):
    """The context from here on."""

    context: Spans


class Step(Record, frozen=True):
    """The latest reply was acted on."""

    seconds: float
    free: bool = False  # It only called compact().
    wants_compaction: bool = False
    invalid: bool = False  # It was malformed, and nothing ran.
    patch: bytes | None = None  # The work tree, where it changed,
    delta: bytes | None = None  # or else that patch as a difference from the one before.
    left_out: tuple[str, ...] | None = None  # Bulky files that it lacks, where the list changed.

    @property
    def changed_files(self) -> bool:
        return self.patch is not None or self.delta is not None

    def patch_after(self, before: bytes) -> bytes:
        if self.delta is not None:
            return with_delta(before, self.delta)
        return before if self.patch is None else self.patch


class Compaction(Record, frozen=True):
    """The latest view rewrote history: with the pending summary, or else with none."""

    trigger: Trigger
    accepted: bool  # An unusable summary leaves the context as it was.
    tokens_before: int
    tokens_after: int
    limit: int | None = None  # The size at which the context counts as full.


class Stop(Record, frozen=True):
    reason: Reason


class Grade(Record, frozen=True):
    resolved: bool  # The reward.
    output: str = ""
    official: bool = False  # The verdict of SWE-bench's own rules, on the whole patch.
    ignored: tuple[str, ...] = ()  # Changed files that the reward leaves out.
    failed: tuple[str, ...] = ()  # Required tests that did not hold.
    exact_match: float | None = None  # Both are means over a task's questions, if it has any.
    f1: float | None = None
    grader: int = 0  # The version of the grading rules. Release 0.1 stored none, and is 0.
    reason: str = ""  # Why the reward is 0.
    never_ran: tuple[tuple[str, str], ...] = ()  # Of `failed`, each with the nearest id that ran.
    forged: bool = False  # The tests seem to pass, but the controls or the witness disagree.
    timed_out: float | None = None  # `limits.test_seconds`, if the tests took too long.
    score: float | None = None  # Partial credit from your own grader, for your own reward to use.

    def is_final(self, test_seconds: float) -> bool:
        """Return whether the grade stands under that limit."""
        return self.timed_out is None or self.timed_out >= test_seconds

    @property
    def scores(self) -> dict[str, float]:
        found = {"exact_match": self.exact_match, "f1": self.f1, "score": self.score}
        return {name: score for name, score in found.items() if score is not None}


class Interim(Record, frozen=True):
    """The verdicts on an earlier work tree, at which some budget would have stopped."""

    calls: int  # The work tree is the one after so many calls were acted on.
    resolved: bool
    official: bool
    grader: int = 0
    timed_out: float | None = None


class Fork(Record, frozen=True):
    """The entries before this one are another episode's."""

    parent: str
    calls: int  # Among those entries.
    compact: bool = False  # The harness makes the next move, which is a compaction.


class Failure(Record, frozen=True):
    """Our infrastructure failed. A retry goes on from the entries before this one."""

    cause: str
    final: bool = False  # Another try would fail too, so only a rerun of the job makes one.


_Moves = Call | Review | Ruling | View | Step | Compaction | Stop
Entry = Start | Message | _Moves | Grade | Interim | Failure | Fork


@dataclass
class Exchange:
    """A call, and the reply that the episode went on from."""

    call: Call
    reply: Message
    review: Review | None = None
    result: Step | Compaction | None = None
    verdict: ProbeVerdict | None = None


@dataclass(frozen=True)
class Rewrite:
    """What an accepted compaction did."""

    compaction: Compaction
    calls: int  # Made before the new context was first used.
    before: list[Message]
    after: list[Message]
    summary: Message | None  # As the model wrote it.


class Episode:
    def __init__(self, start: Start, entries: Iterable[Entry] = ()) -> None:
        self.start = start
        self.entries: list[Entry] = []  # After the start.
        self.fork: Fork | None = None
        self.messages: list[Message] = []
        self.context: list[Message] = []
        self.exchanges: list[Exchange] = []
        self.history: list[list[Message]] = []  # Each step's turn, as it first was.
        self.asides = 0
        self.compactions: list[Compaction] = []
        self.rewrites: list[Rewrite] = []
        self.interims: dict[int, Interim] = {}
        self.failures: list[str] = []
        self.patch = b""
        self.left_out: tuple[str, ...] = ()
        self.reason: Reason | None = None
        self.grade: Grade | None = None
        self.steps = 0
        self.malformed = 0  # Steps at which nothing could be run.
        self.seconds = 0.0
        self.command_seconds = 0.0  # This part does not depend on a server's load.
        self.output_tokens = 0
        self.wants_compaction = False
        self.just_stepped = False  # The context is as the latest step left it.
        self.compactions_in_a_row = 0
        self.steps_since_compaction: int | None = None
        self._numbers: dict[Message, int] = {}
        self._former_context: list[Message] = []
        for entry in entries:
            self.apply(entry)

    @property
    def outcome(self) -> Outcome:
        if self.grade is None:
            return "error"
        return "resolved" if self.grade.resolved else "unresolved"

    @property
    def failure(self) -> Failure | None:
        """The failure at which the episode stands, if nothing has happened since."""
        return last if self.entries and isinstance(last := self.entries[-1], Failure) else None

    @property
    def reward(self) -> float | None:
        return None if self.grade is None else float(self.grade.resolved)

    @property
    def compacted(self) -> bool:
        return bool(self.rewrites)

    @property
    def is_unreadable(self) -> bool:
        return self.left_out == EVERYTHING

    @property
    def is_at_fork(self) -> bool:
        return bool(self.fork and self.fork.calls == len(self.exchanges))

    @property
    def must_compact(self) -> bool:
        return bool(self.is_at_fork and self.fork and self.fork.compact)

    @property
    def pending(self) -> Exchange | None:
        """The latest exchange, until its reply has been acted on."""
        latest = self.exchanges[-1] if self.exchanges else None
        return None if not latest or latest.result or latest.call.purpose in ASIDES else latest

    def number(self, message: Message) -> int | None:
        return self._numbers.get(message)

    def resolve(self, spans: Spans) -> list[Message]:
        messages: list[Message] = []
        for start, stop in spans:
            messages += self.messages[start:stop]
        return messages

    def apply(self, entry: Entry) -> None:
        self.entries.append(entry)
        match entry:
            case Message():
                self._numbers[entry] = len(self.messages)
                self.messages.append(entry)
            case View():
                self._former_context, self.context = self.context, self.resolve(entry.context)
            case Call():
                self.exchanges.append(Exchange(entry, self.messages[entry.reply]))
                self.seconds += entry.seconds
                self.output_tokens += entry.usage.output if entry.purpose != "compress" else 0
                self.asides += entry.purpose in ASIDES
            case Ruling():
                self.exchanges[entry.call].verdict = entry.verdict
            case Review():
                self.exchanges[-1].review = entry
                if entry.correction is not None:
                    self.exchanges[-1].reply = self.messages[entry.correction]
            case Step():
                self._apply_step(entry)
            case Compaction():
                self._apply_compaction(entry)
            case Stop():
                self.reason = entry.reason
                if entry.reason == "sandbox_broken":
                    self.patch, self.left_out = b"", EVERYTHING
            case Grade():
                self.grade = entry
            case Interim():
                self.interims[entry.calls] = entry
            case Failure():
                self.failures.append(entry.cause)
            case Fork():
                self.fork = entry

    def _apply_compaction(self, compaction: Compaction) -> None:
        self.compactions.append(compaction)
        self.just_stepped = False
        if asked := self.pending:
            asked.result = compaction
            self.wants_compaction = False
            self.compactions_in_a_row += 1
        if compaction.accepted:
            self.steps_since_compaction = 0
            contexts, summary = (self._former_context, self.context), asked.reply if asked else None
            self.rewrites.append(Rewrite(compaction, len(self.exchanges), *contexts, summary))

    def _apply_step(self, step: Step) -> None:
        self.exchanges[-1].result = step
        self.seconds += step.seconds
        self.command_seconds += step.seconds
        self.wants_compaction = step.wants_compaction
        self.patch = step.patch_after(self.patch)
        if step.left_out is not None:
            self.left_out = step.left_out
        if not step.free:
            self.history.append(self.context[self.context.index(self.exchanges[-1].reply) :])
            self.just_stepped = True
            self.steps += 1
            self.malformed += step.invalid
            self.compactions_in_a_row = 0
            if self.steps_since_compaction is not None:
                self.steps_since_compaction += 1


def patches_after(exchanges: Iterable[Exchange]) -> Iterator[bytes]:
    """Yield the work tree's patch after each exchange. They are not kept, as they may be large."""
    patch = b""
    for exchange in exchanges:
        if isinstance(exchange.result, Step):
            patch = exchange.result.patch_after(patch)
        yield patch


def begins_with(context: Sequence[Message], beginning: list[Message]) -> bool:
    return [*context[: len(beginning)]] == beginning


def split_turns(context: Sequence[Message]) -> tuple[list[Message], list[list[Message]]]:
    """What precedes the first reply, and then each reply with all that follows it."""
    opening: list[Message] = []
    turns: list[list[Message]] = []
    for message in context:
        if message.role == "assistant":
            turns.append([])
        (turns[-1] if turns else opening).append(message)
    return opening, turns


WORTH_BYTES = 4096  # After a smaller patch, the next one is stored whole.
_OPTIONS: dict[int, int] = {
    CompressionParameter.window_log: 27,  # It spans two patches of the largest size.
    CompressionParameter.enable_long_distance_matching: 1,
}


def delta_between(before: bytes, after: bytes) -> bytes:
    return zstd.compress(after, options=_OPTIONS, zstd_dict=ZstdDict(before, is_raw=True).as_prefix)


def with_delta(before: bytes, delta: bytes) -> bytes:
    return zstd.decompress(delta, ZstdDict(before, is_raw=True).as_prefix)


def calls_compact(reply: Message) -> bool:
    return any(call.name == "compact" for call in reply.calls)


def only_compacts(reply: Message) -> bool:
    return {call.name for call in reply.calls} == {"compact"}


def kind_of(exchange: Exchange) -> ReviewPoint | None:
    """What a reply teaches about compaction."""
    if exchange.call.purpose == "summary":
        return "summary"
    if calls_compact(exchange.reply):
        return "trigger"
    return "continuation" if exchange.review and exchange.review.point == "continuation" else None


def spelled(message: Message) -> str:
    """A message's reasoning, text and calls, for people to read."""
    calls = [
        f"{call.name}({', '.join(f'{key}={value!r}' for key, value in call.arguments.items())})"
        for call in message.calls
    ]
    thought = message.reasoning and f"[reasoning]\n{message.reasoning}\n[end of reasoning]"
    return "\n".join(filter(None, [thought, message.content, *calls]))
