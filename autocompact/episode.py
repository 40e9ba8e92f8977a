"""An episode, and the records that it consists of.

An episode is one rollout of the agent on one task. It is stored as a journal: a list of entries
that only grows. `Episode` applies the entries in order, and so holds the state that they lead to.

A turn is one reply with the tool results that follow it, and a step is a turn that was acted on. An
episode's patch is the diff of its work tree against the task's starting state.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from compression import zstd
from compression.zstd import CompressionParameter, ZstdDict
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

FORMAT_VERSION = 1
CUT_OFF = "Your reply was cut off at the token limit, so nothing ran. Write a shorter one."
# A patch is stored as a delta only if it and the one before have this many bytes.
WORTH_BYTES = 4096
_OPTIONS: dict[int, int] = {
    CompressionParameter.window_log: 27,  # zstd's window must span two patches of the largest size.
    CompressionParameter.enable_long_distance_matching: 1,
}

# These are not `type` statements, so that `get_args` can list their members.
Outcome = Literal["resolved", "unresolved", "error"]
Purpose = Literal["action", "summary", "probe", "compress"]
# The purposes of a strategy's own model calls, whose replies are never acted on.
ASIDES = ("probe", "compress")
# What caused a compaction: the `model` called a tool, a `rubric`'s probe said so, a strategy's
# `rule` such as keep_last applied, or a full context `forced` it.
Trigger = Literal["model", "rubric", "rule", "forced"]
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
EVERYTHING = (".",)  # The value of `left_out` if the work tree cannot be read.
type Spans = list[tuple[int, int]]  # Half-open ranges of message numbers.
type ToolSchema = dict[str, Any]  # A tool in OpenAI's form, which chat templates take too.


class Record(Struct, tag_field="entry", tag=str.lower, omit_defaults=True, frozen=True):
    """The base class of a journal's entries. Each is stored with its class's name as a tag."""


class Start(Record, frozen=True):
    """The first entry of a journal, which says what the episode is."""

    format: int  # The version of the journal's format.
    id: str  # The episode's id in its run, as `ARM/NAME.MEMBER`.
    task: str  # The task's id.
    # The name of the arm, which is the variant of the settings that the episode ran under.
    arm: str
    member: int  # The number of the repeat, or the episode's place in its GRPO group.
    seed: int  # The seed from which the seed of each model call is derived.
    tools: list[ToolSchema]  # The tools that the model is offered.
    # A hash of the tokenizer and chat template to which the token ids belong. It is None if the
    # policy gives no token ids.
    vocabulary: str | None = None


class ToolCall(Struct, frozen=True):
    """One call of a tool in a model's reply."""

    name: str  # The tool's name.
    arguments: dict[str, Any] = {}  # The arguments, by name.
    # The id by which the result refers to this call. It is empty in formats without ids.
    id: str = ""


class Message(Record, frozen=True, eq=False):
    """One message of a conversation: a prompt, a reply or a tool's result.

    Messages compare by identity, so two with the same text are still two messages.
    """

    role: Literal["system", "user", "assistant", "tool"]  # The role that the model sees.
    # Who really wrote the message. `harness` is autocompact itself.
    author: Literal["policy", "judge", "harness", "tool", "compressor"]
    content: str  # The text, without the reasoning and the parsed tool calls.
    calls: tuple[ToolCall, ...] = ()  # The tool calls of a reply.
    call_id: str | None = None  # The id of the call that a tool message answers.
    problem: str | None = None  # Why a reply cannot be acted on, or None if it can.
    # A reply's token ids, exactly as they were sampled. A chat API gives none.
    ids: list[int] | None = None
    logprobs: list[float] | None = None  # The sampler's log-probability of each of `ids`.
    # For each of `ids`, the version of the weights that sampled it.
    versions: list[int] | None = None
    reasoning: str = ""  # The reasoning before the answer. It is never run, or used as a summary.
    # The reply in its provider's own form, which later requests send back.
    native: dict[str, Any] | None = None

    def as_chat(self, spell: Callable[[dict[str, Any]], Any] = dict) -> dict[str, Any]:
        """Return the message in OpenAI's chat form.

        `spell` converts each call's arguments: templates want a mapping, and APIs want JSON text.
        """
        chat: dict[str, Any] = {"role": self.role, "content": self.content}
        for call in self.calls:
            function = {"name": call.name, "arguments": spell(call.arguments)}
            entry = {"id": call.id, "type": "function", "function": function}
            chat.setdefault("tool_calls", []).append(entry)
        if self.call_id is not None:
            chat["tool_call_id"] = self.call_id
        return chat


class Usage(Struct, frozen=True, omit_defaults=True):
    """The token counts of one model call."""

    input: int  # The prompt's tokens, cached ones included.
    output: int  # The reply's tokens, reasoning included.
    # The input tokens that hit the prefix cache, or None if that is not reported.
    cached: int | None = None
    # The output tokens that are reasoning, which a provider may leave out of the next prompt.
    reasoning: int = 0


class Call(Record, frozen=True):
    """One request to a model, and its reply.

    The model is the compressor if the purpose is `compress`, and otherwise the policy.
    """

    purpose: Purpose  # Whether it asked for an action, a summary, a probe or a compression.
    context: Spans  # The messages that were sent. `Episode.resolve` returns them.
    reply: int  # The reply's index in `Episode.messages`.
    finish: Finish  # `length` if the reply was cut off at the token limit, and otherwise `stop`.
    usage: Usage  # The token counts.
    seconds: float  # The time that the model took.
    trigger: Trigger | None = None  # What caused the compaction, if the call asked for a summary.
    # Whether the prompt begins with the previous prompt and the reply that was kept for it.
    extends: bool = False
    # The prompt's token ids: only the new ones if `extends` is true, and otherwise all of them. A
    # chat API gives none.
    prompt_ids: list[int] | None = None


class Review(Record, frozen=True):
    """The judge's verdict on the latest call's reply. A correction replaces that reply."""

    point: ReviewPoint  # What was judged: when to compact, a summary, or an action after one.
    reason: str  # The judge's explanation.
    # The index in `Episode.messages` of the judge's own reply, or None if it kept the policy's.
    correction: int | None = None
    # Whether the agent went so far astray after a compaction that no correction would help.
    off_track: bool = False


class Ruling(Record, frozen=True):
    """The verdict of a probe, which is a call that asks the policy whether to compact."""

    call: int  # The probe's index in `Episode.exchanges`.
    verdict: ProbeVerdict  # What the strategy made of the probe's reply.


class View(Record, frozen=True):
    """An entry that sets the context: the messages that the model sees from here on."""

    context: Spans  # The messages of the new context.


class Step(Record, frozen=True):
    """An entry that says that the latest reply was acted on, and how the work tree changed."""

    seconds: float  # The time that the tools took.
    free: bool = False  # Whether the reply only called compact(), and so counts as no step.
    wants_compaction: bool = False  # Whether the reply asked for a summary.
    invalid: bool = False  # Whether the reply was malformed, so that nothing ran.
    patch: bytes | None = None  # The whole patch, if it changed and is not stored as `delta`.
    delta: bytes | None = None  # The changed patch, compressed against the one before.
    # The bulky files that the patch leaves out, or None if that list did not change.
    left_out: tuple[str, ...] | None = None

    @property
    def changed_files(self) -> bool:
        """Whether the step changed the work tree."""
        return self.patch is not None or self.delta is not None

    def patch_after(self, before: bytes) -> bytes:
        """Return the patch after this step, given the patch before it."""
        if self.delta is not None:
            return with_delta(before, self.delta)
        return before if self.patch is None else self.patch


class Compaction(Record, frozen=True):
    """An entry that says that the context was compacted, or that an attempt failed.

    The latest `View` holds the result. If a summary was pending, the compaction used it.
    """

    trigger: Trigger  # What caused the compaction.
    accepted: bool  # False if the summary was unusable, so that the history stayed in place.
    tokens_before: int  # The size of the context before the compaction.
    tokens_after: int  # The size of the context after the compaction.
    limit: int | None = None  # The size at which the context counted as full, in tokens.


class Stop(Record, frozen=True):
    """The entry that ends the agent's work. The grade follows it."""

    reason: Reason  # Why the episode ended.


class Grade(Record, frozen=True):
    """The result of grading an episode's final patch or answers."""

    resolved: bool  # Whether the task is solved. This is the 0/1 reward.
    output: str = ""  # The output of the tests, or the grader's own account.
    official: bool = False  # The verdict of SWE-bench's own rules on the whole patch.
    # The changed files that were left out when `resolved` was decided.
    ignored: tuple[str, ...] = ()
    failed: tuple[str, ...] = ()  # The required tests that did not pass. A long list is cut short.
    # The mean exact match over the task's questions, if it has any.
    exact_match: float | None = None
    f1: float | None = None  # The mean F1 score over the task's questions, if it has any.
    grader: int = 0  # The version of the grading rules. A grade from release 0.1 has 0.
    reason: str = ""  # Why the reward is 0.
    # The tests in `failed` that never ran, each with the most similar test id that did run.
    never_ran: tuple[tuple[str, str], ...] = ()
    # Whether the test results look forged. Either a control (a test planted to expose a forgery)
    # was tripped, or the witness (a recorder inside the test runner) disagrees with the printed
    # results.
    forged: bool = False
    # The value of `limits.test_seconds` if the tests took too long, and otherwise None.
    timed_out: float | None = None
    score: float | None = None  # Partial credit from your own grader, for your own reward to use.

    def is_final(self, test_seconds: float) -> bool:
        """Return whether the grade stands under this time limit, or the tests must run again."""
        return self.timed_out is None or self.timed_out >= test_seconds

    @property
    def scores(self) -> dict[str, float]:
        """Those of `exact_match`, `f1` and `score` that are set, by name."""
        found = {"exact_match": self.exact_match, "f1": self.f1, "score": self.score}
        return {name: score for name, score in found.items() if score is not None}


class Interim(Record, frozen=True):
    """The grade of an earlier patch, at which a cost budget would have ended the episode."""

    calls: int  # The patch is the one after this many model calls had been acted on.
    resolved: bool  # Whether that patch solves the task.
    official: bool  # The verdict of SWE-bench's own rules on that patch.
    grader: int = 0  # The version of the grading rules.
    # The value of `limits.test_seconds` if the tests took too long, and otherwise None.
    timed_out: float | None = None


class Fork(Record, frozen=True):
    """An entry that says that the entries before it were copied from another episode."""

    parent: str  # The id of that other episode.
    calls: int  # The number of model calls that were copied.
    compact: bool = False  # Whether the harness makes the next move, which is then a compaction.


class Failure(Record, frozen=True):
    """An infrastructure error. A retry goes on from the entries before this one."""

    cause: str  # The error's message.
    # Whether a retry would fail too, so that the episode is tried again only if the job is rerun.
    final: bool = False


_Moves = Call | Review | Ruling | View | Step | Compaction | Stop
Entry = Start | Message | _Moves | Grade | Interim | Failure | Fork


@dataclass
class Exchange:
    """A model call, with the reply that the episode went on from and what came of it."""

    call: Call  # The request.
    reply: Message  # The model's reply, or the judge's correction if there is one.
    review: Review | None = None  # The judge's verdict, if a judge reviewed the reply.
    result: Step | Compaction | None = None  # What the reply led to, once it has been acted on.
    verdict: ProbeVerdict | None = None  # The verdict, if the call was a probe.


@dataclass(frozen=True)
class Rewrite:
    """The context before and after an accepted compaction."""

    compaction: Compaction  # The journal's entry, with the trigger and the sizes.
    calls: int  # The number of model calls that were made before the new context was first used.
    before: list[Message]  # The context before the compaction.
    after: list[Message]  # The context after the compaction.
    summary: Message | None  # The summary as it was written, or None if the compaction used none.


class Episode:
    """One rollout of the agent on one task: its messages, model calls, compactions and grade.

    Every attribute is derived from the journal's entries. Read them freely, but change none.
    """

    def __init__(self, start: Start, entries: Iterable[Entry] = ()) -> None:
        self.start = start  # The episode's id, task, arm, seed and tools.
        self.entries: list[Entry] = []  # The journal's entries after `start`.
        self.fork: Fork | None = None  # Where the episode was forked from another, if it was.
        # Every message in the order in which it was stored, with those that compaction dropped and
        # those that the judge replaced.
        self.messages: list[Message] = []
        self.context: list[Message] = []  # The messages that the model sees at present.
        self.exchanges: list[Exchange] = []  # Every model call with its reply, in order.
        # Each step's turn as the model first saw it, whatever compaction did to it later.
        self.history: list[list[Message]] = []
        # The number of model calls that the strategy made: probes and compressions.
        self.asides = 0
        # Every compaction, with those whose summary was rejected.
        self.compactions: list[Compaction] = []
        self.rewrites: list[Rewrite] = []  # The context before and after each accepted compaction.
        # The grades of earlier patches, by the number of model calls that led to each.
        self.interims: dict[int, Interim] = {}
        self.failures: list[str] = []  # The message of each infrastructure error so far.
        self.patch = b""  # The diff of the work tree against the task's starting state.
        self.left_out: tuple[str, ...] = ()  # The bulky files that `patch` leaves out.
        self.reason: Reason | None = None  # Why the episode ended, or None if it has not.
        self.grade: Grade | None = None  # The grade, or None if there is none yet.
        self.steps = 0  # The number of steps. A reply that only calls compact() is not counted.
        self.malformed = 0  # The number of steps whose reply was malformed, so that nothing ran.
        self.seconds = 0.0  # The time spent in model calls and tools.
        # The time spent in tools alone, which does not depend on a model server's load.
        self.command_seconds = 0.0
        self.output_tokens = 0  # The number of tokens that the policy wrote.
        # Whether the agent has asked for a summary that is still due.
        self.wants_compaction = False
        self.just_stepped = False  # Whether the context is as the latest step left it.
        self.compactions_in_a_row = 0  # The number of summaries since the latest step.
        # The number of steps since the latest accepted compaction, or None if there has been none.
        self.steps_since_compaction: int | None = None
        self._numbers: dict[Message, int] = {}
        self._former_context: list[Message] = []
        for entry in entries:
            self.apply(entry)

    @property
    def outcome(self) -> Outcome:
        """`resolved` or `unresolved` by the grade, or `error` if the episode has no grade."""
        if self.grade is None:
            return "error"
        return "resolved" if self.grade.resolved else "unresolved"

    @property
    def failure(self) -> Failure | None:
        """The latest infrastructure error, or None if there is none or the episode went on."""
        return last if self.entries and isinstance(last := self.entries[-1], Failure) else None

    @property
    def reward(self) -> float | None:
        """1 if the task is solved and 0 if not, before any shaping. None if there is no grade."""
        return None if self.grade is None else float(self.grade.resolved)

    @property
    def compacted(self) -> bool:
        """Whether the context was compacted at least once."""
        return bool(self.rewrites)

    @property
    def is_unreadable(self) -> bool:
        """Whether the work tree could not be read, so that there is no patch to grade."""
        return self.left_out == EVERYTHING

    @property
    def is_at_fork(self) -> bool:
        """Whether the episode is a fork that has made no model call of its own yet."""
        return bool(self.fork and self.fork.calls == len(self.exchanges))

    @property
    def must_compact(self) -> bool:
        """Whether the episode is a fork whose next move must be a compaction."""
        return bool(self.is_at_fork and self.fork and self.fork.compact)

    @property
    def pending(self) -> Exchange | None:
        """The latest exchange if its reply has yet to be acted on, and otherwise None."""
        latest = self.exchanges[-1] if self.exchanges else None
        return None if not latest or latest.result or latest.call.purpose in ASIDES else latest

    def number(self, message: Message) -> int | None:
        """Return the message's index in `messages`, or None if it is not stored."""
        return self._numbers.get(message)

    def resolve(self, spans: Spans) -> list[Message]:
        """Return the messages in these ranges of indices."""
        messages: list[Message] = []
        for start, stop in spans:
            messages += self.messages[start:stop]
        return messages

    def apply(self, entry: Entry) -> None:
        """Append a journal entry, and update the state by it."""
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
    """Yield the patch after each exchange. The patches are not kept, as they may be large."""
    patch = b""
    for exchange in exchanges:
        if isinstance(exchange.result, Step):
            patch = exchange.result.patch_after(patch)
        yield patch


def begins_with(context: Sequence[Message], beginning: list[Message]) -> bool:
    """Return whether the context begins with these very messages."""
    return [*context[: len(beginning)]] == beginning


def split_turns(context: Sequence[Message]) -> tuple[list[Message], list[list[Message]]]:
    """Split a context into the messages before the first reply, and the turns after them."""
    opening: list[Message] = []
    turns: list[list[Message]] = []
    for message in context:
        if message.role == "assistant":
            turns.append([])
        (turns[-1] if turns else opening).append(message)
    return opening, turns


def delta_between(before: bytes, after: bytes) -> bytes:
    """Return the patch `after`, compressed against the patch `before`."""
    return zstd.compress(after, options=_OPTIONS, zstd_dict=ZstdDict(before, is_raw=True).as_prefix)


def with_delta(before: bytes, delta: bytes) -> bytes:
    """Return the patch that `delta_between` compressed against `before`."""
    return zstd.decompress(delta, ZstdDict(before, is_raw=True).as_prefix)


def calls_compact(reply: Message) -> bool:
    """Return whether the reply calls compact()."""
    return any(call.name == "compact" for call in reply.calls)


def only_compacts(reply: Message) -> bool:
    """Return whether the reply calls compact() and no other tool."""
    return {call.name for call in reply.calls} == {"compact"}


def kind_of(exchange: Exchange) -> ReviewPoint | None:
    """Return which part of compaction a reply teaches, or None if it is an ordinary action.

    The parts are the `trigger` (calling compact()), the `summary`, and the `continuation` (an
    action that the judge reviewed after a compaction).
    """
    if exchange.call.purpose == "summary":
        return "summary"
    if calls_compact(exchange.reply):
        return "trigger"
    return "continuation" if exchange.review and exchange.review.point == "continuation" else None


def spelled(message: Message) -> str:
    """Return a message's reasoning, text and tool calls as text for people to read."""
    calls = [
        f"{call.name}({', '.join(f'{key}={value!r}' for key, value in call.arguments.items())})"
        for call in message.calls
    ]
    thought = message.reasoning and f"[reasoning]\n{message.reasoning}\n[end of reasoning]"
    return "\n".join(filter(None, [thought, message.content, *calls]))
