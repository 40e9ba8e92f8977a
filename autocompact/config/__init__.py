"""Every key of a recipe, with its type and default.

The keys are grouped in sections. Three classes at the end collect them, each including the one
before: what one conversation needs, what many episodes need, and the whole recipe. Code takes the
smallest that serves it, so the type checker keeps it away from the other keys.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

# The current edition: the version of the defaults that shape results, which are the prompts, the
# judge's protocol, the task split and the sampling settings.
EDITION = 2

type Count = Annotated[int, Meta(ge=1)]
type Whole = Annotated[int, Meta(ge=0)]
type Positive = Annotated[float, Meta(gt=0, le=1e12)]
type NotNegative = Annotated[float, Meta(ge=0, le=1e12)]
type Share = Annotated[float, Meta(gt=0, le=1)]
type Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]


class Section(Struct, forbid_unknown_fields=True, kw_only=True):
    """The base class of every section of a recipe. It refuses unknown keys."""


def _choice(value: str, key: str, *built_in: str) -> str:
    """Return a built-in name in lower case, or a plug-in's name as it is."""
    if ":" not in value and (value := value.lower()) not in built_in:
        raise ValueError(f"`{key}` cannot be {value!r}: use {', '.join(built_in)}, or FILE.py:Name")
    return value


class TasksConfig(Section):
    """Which tasks a job runs on.

    The filters, from `exclude` to `part`, apply in the order in which they are listed.
    """

    # Where the tasks come from: a name in envs/, a Hugging Face data set's id, a file of tasks, or
    # your own source as `file.py:Name`.
    source: str = ""
    # The split of a Hugging Face data set. Unset: the one named in envs/, or else `test`.
    split: str | None = None
    exclude: list[str] = []  # The ids of tasks to leave out, before their rows are parsed.
    ids: list[str] | None = None  # Keep only the tasks with these ids. Unset: keep all.
    # Keep only the tasks of these repositories, each as `owner/name`. Unset: keep all.
    repos: list[str] | None = None
    start: Whole = 0  # Drop the tasks before this position, counted from 0.
    # Drop the tasks from this position on, counted from 0. Unset: keep them to the end.
    stop: Count | None = None
    sample: Count | None = None  # Keep this many tasks, drawn at random. Unset: keep all.
    shuffle: bool = False  # Put the tasks in a random order.
    sample_seed: int = 0  # The seed of `tasks.sample` and `tasks.shuffle`.
    limit: Count | None = None  # Keep only this many tasks, from the front. Unset: keep all.
    # Keep all tasks, or only the `train` or the `test` side of a split by task id.
    part: Literal["all", "train", "test"] = "all"
    # The share of the tasks that `tasks.part` puts on the test side.
    test_share: Annotated[float, Meta(gt=0, lt=1)] = 0.5
    # How `tasks.part` and `grpo.eval_share` split the tasks. With `id`, a task's side depends on
    # its id alone, and the share is approximate. With `rank`, the share is exact, but a task can
    # change sides when the set changes.
    split_by: Literal["id", "rank"] = "id"
    held_out: list[str] = []  # Task sources with which the training set may share no task.
    # Allow training on evaluation tasks, which is useful only to test the pipeline.
    allow_overlap: bool = False
    # Drop the tasks whose reward cannot be trusted, such as those that the gold patch fails or the
    # empty patch passes. Unset: only for training.
    validate: bool | None = None
    # How many times validation grades each task's gold patch and empty patch.
    validation_repeats: Count = 3


class PolicyConfig(Section):
    """The model that acts as the agent, and how it is sampled."""

    # How the model is run. `local` uses transformers in this process, `vllm` exchanges token ids
    # with a vLLM server, and `chat` uses an OpenAI-compatible API, which gives no token ids.
    backend: Literal["local", "vllm", "chat"] = "local"
    # The model: a folder, a Hugging Face id, a name in configs/models/, or its name at the server.
    model: str = ""
    # The server's address, ending in /v1. Unset: with `backend=vllm` the job starts its own server,
    # and `backend=chat` uses OpenAI.
    url: str | None = None
    server_args: list[str] = []  # Further arguments for the `vllm serve` that the job starts.
    # The model that `model` was trained from. The memory plan uses its size if the `model` folder
    # exists only on the cluster. Unset: the plan reads `model` itself.
    base: str | None = None
    # The folder or Hugging Face id of the tokenizer. Unset: the model's own.
    tokenizer: str | None = None
    # A chat template: a name in configs/templates/, or a file. Unset: the model's own.
    template: str | None = None
    # Which of OpenAI's APIs `backend=chat` speaks: Chat Completions or Responses.
    api: Literal["chat", "responses"] = "chat"
    # The environment variable that holds the server's API key. Unset: OpenAI gets OPENAI_API_KEY,
    # and any other server gets no key.
    api_key_env: str | None = None
    # The sampling temperature. Unset: 1, or a chat API's own default.
    temperature: NotNegative | None = None
    # The probability mass that nucleus sampling keeps. Unset: 1, or a chat API's own default.
    top_p: Share | None = None
    # Take unset sampling settings from the model's card, if configs/sampling/ has it. SFT and GRPO
    # ignore this.
    model_card: bool = False
    # Fields to merge into the body of each request. See docs/models.md.
    request: dict[str, Any] = {}
    # Seconds to wait for a reply, or for a rate limit or an outage to end.
    timeout: Positive = 1800
    batch_size: Count = 64  # The most replies that `backend=local` samples in one batch.
    cache_tokens: Count = 65536  # The size of the KV cache of `backend=local`, in tokens.

    @property
    def in_job(self) -> bool:
        """Whether the job loads or serves the model itself, and so holds its weights."""
        return self.backend != "chat" and not self.url

    @property
    def sampling_temperature(self) -> float:
        """The temperature for a sampler of token ids, which is 1 if none is set."""
        return 1.0 if self.temperature is None else self.temperature

    @property
    def template_options(self) -> dict[str, Any]:
        """The chat template's variables, from `request.chat_template_kwargs`."""
        return self.request.get("chat_template_kwargs") or {}

    @property
    def sampler_request(self) -> dict[str, Any]:
        """The fields of `request` for a sampler of token ids, which renders no template."""
        return {key: item for key, item in self.request.items() if key != "chat_template_kwargs"}


class ContextConfig(Section):
    """The context window, and the strategy that compacts the context.

    A turn is one reply of the model with the tool results that follow it.
    """

    # The compaction strategy: a name in docs/strategies.md, or your own as `file.py:Class`.
    strategy: str = "learned"
    # The context window, in tokens. No request's input plus output exceeds it. For RL training, the
    # default is published (AutoCompact).
    window: Count = 32768
    # Force a summary before a request's input would exceed this many tokens. Unset: only the
    # strategy decides when to compact.
    force_at: Count | None = None
    # How many recent turns are kept whole beside a summary. It is also the number of turns that the
    # strategies `keep_last` and `mask_observations` leave untouched.
    keep_turns: Whole = 2
    # The most tokens in one reply. Unset: a quarter of the window, at most 4,096.
    reply_tokens: Count | None = None
    # The most tokens in one summary. Unset: an eighth of the window, at most 2,048.
    summary_tokens: Count | None = None
    # The most tokens in one tool result. A longer result loses its middle. Unset: a quarter of the
    # window, at most 4,096.
    observation_tokens: Count | None = None
    # How many summaries may follow each other with no step between them. One more ends the episode.
    compactions_in_a_row: Count = 2
    show_usage: bool = False  # Tell the agent after each turn how full its context is.
    # Skip a strategy's optional compaction if too few steps remain for it to pay for itself. This
    # needs `prices`.
    tail_guard: bool = False
    # The number of steps between summaries in the strategy `interval`, and between probes in the
    # strategy `rubric`. A probe asks the policy whether it is time to compact.
    every: Count = 10
    # The questions that the strategy `rubric` asks: a name in configs/rubrics/, or a file.
    rubric: str = "coding"
    probe_tokens: Count = 400  # The most tokens in the reply to a probe of the strategy `rubric`.
    # The share of the window at which the strategy `rubric` forces a summary. The default is
    # published (SelfCompact).
    backstop: Share = 0.3
    # The compressor's instructions in the strategy `guideline`: a name in configs/guidelines/, or a
    # file.
    guideline: str = "default"
    # What the strategy `guideline` compresses: the history, or each long tool result.
    compress: Literal["history", "observation"] = "history"
    # The strategies `guideline` and `llmlingua` compress a history of more tokens than this. The
    # default is published (ACON).
    history_tokens: Count = 4096
    # With `compress=observation`, the strategy `guideline` compresses a tool result of more tokens
    # than this. The default is published (ACON).
    observation_threshold: Count = 1024
    # The share of the tokens that the strategy `llmlingua` keeps. The default is published (ACON).
    keep_rate: Share = 0.3
    # The LLMLingua-2 model with which the strategy `llmlingua` prunes tokens.
    llmlingua_model: str = "microsoft/llmlingua-2-bert-base-multilingual-cased-meetingbank"
    # How many earlier turns the strategy `retrieval` keeps beside the last one. The default is
    # published (ACON).
    retrieved_turns: Count = 4
    # The sentence-transformers model with which the strategy `retrieval` compares turns.
    embedding_model: str = "sentence-transformers/all-MiniLM-L6-v2"
    options: dict[str, Any] = {}  # Free-form settings for a strategy of your own.

    def __post_init__(self) -> None:
        if ":" not in self.strategy:
            self.strategy = self.strategy.lower()

    @property
    def reply_limit(self) -> int:
        """The most tokens in one reply: `reply_tokens`, or its default for this window."""
        return self.reply_tokens or min(4096, self.window // 4)

    @property
    def may_compress(self) -> bool:
        """Whether the strategy may call the compressor."""
        return self.strategy == "guideline" or ":" in self.strategy

    @property
    def summary_limit(self) -> int:
        """The most tokens in one summary: `summary_tokens`, or its default for this window."""
        return self.summary_tokens or min(2048, self.window // 8)

    @property
    def observation_limit(self) -> int:
        """The most tokens in one tool result: `observation_tokens`, or its default."""
        return self.observation_tokens or min(4096, self.window // 4)


class AgentConfig(Section):
    """The agent's tools, and the loop that runs them."""

    tools: list[str] = []  # Tools to offer beside the built-in ones, each as `file.py:Name`.
    loop: str | None = None  # An agent of your own, as `file.py:Name`. Unset: the built-in one.


class LimitsConfig(Section):
    """The limits on one episode, and on the commands and tests that run for it."""

    # The most steps in an episode. A step is one reply and its tool calls, but a reply that only
    # calls `compact()` does not count.
    steps: Count = 100
    # The most tokens that the policy may write in an episode. Unset: no limit.
    tokens: Count | None = None
    # The most seconds that an episode may spend in its commands, in total.
    seconds: Positive = 7200
    # The most that an episode's model calls may cost at `prices`, in USD. The reply that passes
    # this limit is not acted on. Unset: no limit.
    usd: Positive | None = None
    command_seconds: Positive = 120  # The most seconds that one command of the agent may take.
    test_seconds: Positive = 1800  # The most seconds that one run of a task's tests may take.


class SandboxConfig(Section):
    """The sandbox in which an episode's commands and tests run, and its resources."""

    # The kind of sandbox: `docker`, `bubblewrap`, `apptainer`, or your own as `file.py:Name`.
    # `auto` uses Docker for a task that names an image, and bubblewrap for the others.
    backend: str = "auto"
    cpus: Count = 2  # The CPU cores of one sandbox. This also sets its number of BLAS threads.
    # The memory of one sandbox, in GiB. No file that it writes may be larger than this either.
    memory_gb: Annotated[float, Meta(ge=0.125, le=1e6)] = 8
    # The most processes and threads in one sandbox.
    processes: Annotated[int, Meta(ge=32, le=4_000_000)] = 2048

    def __post_init__(self) -> None:
        self.backend = _choice(self.backend, "backend", "auto", "docker", "bubblewrap", "apptainer")

    @property
    def memory_bytes(self) -> int:
        """The memory of one sandbox, in bytes."""
        return int(self.memory_gb * 2**30)


class ImagesConfig(Section):
    """How the tasks' container images and environments are pulled or built.

    Registries are given the credentials that `docker login` stored.
    """

    # A registry to ask in place of Docker Hub, as HOST[:PORT][/PREFIX]. Unset: no mirror.
    mirror: str | None = None
    # Load images from this tar file of `docker save`, or from a folder of such files. Unset: images
    # are pulled or built.
    archives: str | None = None
    parallel: Count = 4  # The most pulls and builds that run at once.
    patience: NotNegative = 21600  # Seconds to wait for a registry's pull limit to lift.
    # The disk space that one image is assumed to add, in GiB, when free space is checked. Unset: 1,
    # or 3 if images are unpacked into folders.
    size_gb: NotNegative | None = None
    reserve_gb: NotNegative = 5  # The disk space that must stay free, in GiB.


class PricesConfig(Section):
    """The prices of a model's tokens, from which costs are computed."""

    # A price list: a name in configs/prices/, or a file. The section's other keys override it.
    # Unset: only those keys count.
    preset: str | None = None
    input: NotNegative = 0  # USD per million input tokens that miss the prefix cache.
    # USD per million input tokens that hit the prefix cache. Unset: a fifth of the input price. The
    # default is published (AutoCompact).
    cached: NotNegative | None = None
    output: NotNegative = 0  # USD per million output tokens.
    source: str = ""  # Where the prices come from, for the record.
    date: str = ""  # The date on which the prices were read, for the record.

    @property
    def cached_rate(self) -> float:
        """The price of cached input: `cached`, or else a fifth of the input price."""
        return self.input / 5 if self.cached is None else self.cached

    @property
    def are_set(self) -> bool:
        """Whether an input or an output price is given."""
        return bool(self.input or self.output)


class HelperConfig(PolicyConfig):
    """A second model: the compressor, or the optimizer that rewrites the compressor's guideline.

    It takes the keys of `policy` too. If it has no `model`, the policy does its work.
    """

    # This model's context window, in tokens. A longer input loses its middle.
    window: Count = 32768
    # The most tokens in one reply. Unset: a quarter of the window, at most 4,096.
    reply_tokens: Count | None = None
    # The prices of this model's tokens. If none are given, the policy's apply.
    prices: PricesConfig = field(default_factory=PricesConfig)

    @property
    def reply_limit(self) -> int:
        """The most tokens in one reply: `reply_tokens`, or its default for this window."""
        return self.reply_tokens or min(4096, self.window // 4)


class OptimizeConfig(Section):
    """The job `optimize`, which tunes the compressor's guideline as ACON does.

    Its first step rewrites the guideline to solve more tasks, and its second to compress more.
    """

    # How many guidelines the optimizer writes in each of its two steps. The default is published
    # (ACON).
    candidates: Count = 5
    episodes: Count = 20  # The most episodes that the optimizer studies in one step.
    prompts: str = "default"  # The optimizer's prompts: a name in configs/optimizer/, or a file.


class EvaluationConfig(Section):
    """What the job `evaluate` measures and exports.

    A finished run may be run again with other values, except for `network`. That calls no model.
    """

    # The costs per task, in USD, at which the solve rate is reported. Unset: the six published
    # budgets (AutoCompact), and others that span what the episodes cost.
    budgets: Annotated[tuple[Positive, ...], Meta(max_length=100)] | None = None
    # Also grade each task's gold patch and empty patch, to show the tasks that cannot be solved or
    # cannot be failed.
    gold: bool = True
    # Give the tests a network, as the official SWE-bench harness does. This cannot change once the
    # run has begun.
    network: bool = False
    official: bool = False  # Score the predictions again with the unmodified SWE-bench harness.
    # Another run's folder, whose results sort the tasks into difficulty bins. Unset: the tasks' own
    # difficulty labels do.
    difficulty_from: str | None = None
    # The name of an arm. Every other arm's solve rate is also reported as a share of this arm's.
    # Unset: no shares are reported.
    reference: str | None = None
    # Export the compressor's inputs and outputs in solved episodes, as SFT data.
    pairs: bool = False


class TimingConfig(Section):
    """The part of an evaluation that measures what compacting at a given step is worth.

    It forks episodes of the recipe's top-level policy, and continues each with and without a
    compaction. See docs/timing.md.
    """

    # The steps after which episodes are forked. If the list is empty, timing is not measured.
    after_steps: list[Count] = []
    # How many continuations compact at each fork. As many again go on without compacting.
    continuations: Annotated[int, Meta(ge=2, multiple_of=2)] = 8
    # The arm that serves as the fixed schedule, with which the model's timing is compared. Unset:
    # the schedule is to compact after the one step that is best over all episodes.
    fixed: str | None = None


class JudgeConfig(Section):
    """The judge, which reviews and corrects the policy's replies in the job `collect`."""

    model: str = ""  # The name of the judge's model at its server.
    # Which of OpenAI's APIs the judge speaks: Responses or Chat Completions. With `terminal`, you
    # are the judge, and answer in the terminal.
    api: Literal["responses", "chat", "terminal"] = "responses"
    # A judge written in Python, as `package.module:Class` or `file.py:Class`. Unset: a model or the
    # terminal judges.
    rules: str | None = None
    url: str | None = None  # The address of the judge's server, ending in /v1. Unset: OpenAI's.
    # The environment variable that holds the server's API key. Unset: OpenAI gets OPENAI_API_KEY,
    # and any other server gets no key.
    api_key_env: str | None = None
    protocol: str = "protocol"  # The judge's instructions: a name in judge/, or a file.
    continuation_turns: Whole = 2  # How many actions after a compaction the judge may correct.
    # The most tokens in one reply of the judge, with its reasoning. The limit is doubled after a
    # reply that was cut off.
    max_tokens: Count = 4096
    # The most requests that are made to get one valid verdict.
    attempts: Annotated[int, Meta(ge=1, le=8)] = 3
    # The judge's sampling temperature. Unset: the server's default.
    temperature: NotNegative | None = None
    # The judge's reasoning effort, such as `low` or `high`. Unset: the server's default.
    reasoning_effort: str | None = None
    # Fields to merge into the body of each request. See docs/models.md.
    request: dict[str, Any] = {}
    timeout: Positive = 900  # Seconds to wait for a reply, or for a rate limit or an outage to end.
    prices: PricesConfig = field(default_factory=PricesConfig)  # The prices of the judge's tokens.
    # The job stops before its judge can cost more than this, in USD. Unset: no cap.
    max_usd: NotNegative | None = None

    @property
    def kind(self) -> Literal["rules", "terminal", "model"]:
        """Who judges: Python `rules`, a person at the `terminal`, or a `model`."""
        return "rules" if self.rules else "terminal" if self.api == "terminal" else "model"


class SftConfig(Section):
    """The job `sft`, which fine-tunes the policy on corrected trajectories.

    An example is one segment: a stretch of an episode in which the context only grows.
    """

    data: str = ""  # The examples: the run folder of a `collect` job, or a JSONL or Parquet file.
    epochs: Count = 2  # Passes over the examples. The default is published (AutoCompact).
    batch_size: Count = 8  # Examples per update. The default is published (AutoCompact).
    learning_rate: Positive = 5e-7  # The learning rate. The default is published (AutoCompact).
    # Which replies are trained on. `trajectory` takes the policy's and the judge's, and
    # `corrections` only the judge's. The default is published (AutoCompact).
    loss: Literal["trajectory", "corrections"] = "trajectory"
    max_tokens: Count | None = None  # The most tokens in one example. Unset: the model's own limit.
    # What happens if an example is too long: `refuse` stops the job before it trains, and `skip`
    # leaves the example out. Either way the example is named, and never truncated.
    too_long: Literal["refuse", "skip"] = "refuse"
    # The share of the tasks whose examples are held out to compute a validation loss.
    validation: Annotated[float, Meta(ge=0, lt=1)] = 0
    validate_every: Count = 25  # Updates between two computations of the validation loss.
    # After training, measure how often the model compacts on this many held-out tasks. 0 skips this
    # check.
    check_tasks: Whole = 0


class GrpoConfig(Section):
    """The job `grpo`, which trains the policy by asynchronous GRPO on the tasks' outcomes."""

    # The number of updates. Unset: as many as `grpo.epochs` has tasks for.
    steps: Count | None = None
    # Passes over the tasks. Unset: one, or as many as `grpo.steps` needs.
    epochs: Count | None = None
    # The number of episodes in a group. They share a task, and their mean reward is the baseline.
    # The default is published (AutoCompact).
    group_size: Annotated[int, Meta(ge=2)] = 8
    # Groups per update. That it counts groups is our reading. The default is published
    # (AutoCompact).
    batch_size: Count = 64
    learning_rate: Positive = 1e-6  # The learning rate. The default is published (AutoCompact).
    # By how many updates the weights that sampled a trained token may lag behind the learner's.
    # With 0, training is on-policy.
    max_staleness: Whole = 1
    # The policy-gradient loss. `token_mean` weighs every token of a batch alike, and `episode_mean`
    # every episode. Give your own loss as `file.py:Name`. The default is published (AutoCompact).
    loss: str = "token_mean"
    # Your own function that reshapes an episode's reward, as `file.py:Name`. Unset: the reward is
    # the 0/1 outcome, after `grpo.unsubmitted_reward` and `grpo.cost_weight`.
    reward: str | None = None
    # A floor under the standard deviation that divides a group's advantages. Unset: no floor, or
    # with `grpo.cost_weight` the least deviation that a group with mixed outcomes can have.
    min_std: NotNegative | None = None
    # Do not train on episodes that ended without `submit()`. They still count in the baseline.
    mask_unfinished: bool = False
    # The reward of an episode that solved its task, but ended without `submit()`. The default is
    # published (AutoCompact).
    unsubmitted_reward: Annotated[float, Meta(ge=0, le=1)] = 1
    # The weight of a KL penalty towards the starting model. The default is published (AutoCompact).
    kl: NotNegative = 0
    # Subtract this from the reward for each USD that the episode costs at `prices`.
    cost_weight: NotNegative = 0
    # End training once its batches have held this many sampled tokens. Unset: no limit.
    max_tokens: Count | None = None
    # The share of the tasks that is held out for evaluation, and never trained on.
    eval_share: Annotated[float, Meta(ge=0, lt=1)] = 0
    eval_every: Count = 10  # Updates between two evaluations on the held-out tasks.
    # Stop the run if the sampler's and the learner's log-probabilities differ by more than this, in
    # nats per token.
    max_gap: Positive = 0.25
    # Stop the run if more than this share of recent episodes end in an infrastructure error.
    max_error_rate: Annotated[float, Meta(gt=0, lt=1)] = 0.25
    stall_seconds: Positive = 14400  # Stop the run if no group finishes for this many seconds.

    def __post_init__(self) -> None:
        self.loss = _choice(self.loss, "loss", "token_mean", "episode_mean")


class LearnerConfig(Section):
    """The learner, which computes the updates of SFT and GRPO and saves checkpoints."""

    # The most tokens in one forward and backward pass, where a shared prefix counts once. A longer
    # sample gets a pass of its own.
    micro_batch_tokens: Count = 32768
    max_grad_norm: Positive = 1.0  # The norm to which the gradient is clipped.
    # Recompute activations in the backward pass, to save memory.
    gradient_checkpointing: bool = True
    # GPU memory, in GiB, for attention outputs that are kept and not recomputed. It applies with
    # `gpu_kernels` and `gradient_checkpointing`. Unset: 15% of the GPU's memory.
    kept_gb: NotNegative | None = None
    # Pack several samples into one pass. If this is off, transformers' own forward pass takes one
    # sample at a time.
    packing: bool = True
    # Compute attention in blocks, with cuDNN or flash attention. See docs/performance.md.
    gpu_kernels: bool = False
    compile: bool = False  # Compile the model's layers with `torch.compile`.
    checkpoint_every: Count = 10  # Updates between two checkpoints.
    keep_checkpoints: Count = 2  # How many of the latest checkpoints are kept.
    # On Ray, keep the optimizer's state and the gradients in host memory.
    offload_optimizer: bool = False
    # Train only LoRA adapters of this rank. Unset: train all weights.
    lora_rank: Count | None = None
    lora_alpha: Positive | None = None  # LoRA's scaling parameter alpha. Unset: twice the rank.


class WandbConfig(Section):
    """Logging of training metrics to Weights & Biases.

    The API key and the mode come from W&B's own variables, WANDB_API_KEY and WANDB_MODE.
    """

    project: str | None = None  # The W&B project. Unset: nothing is sent.
    entity: str | None = None  # The W&B team or user. Unset: W&B's default.
    name: str | None = None  # The run's name in W&B. Unset: the name of the run folder.


class ClusterConfig(Section):
    """How a job uses the nodes and GPUs of a Ray cluster. See docs/cluster.md."""

    # Where the model runs. `cpu` rehearses the job without a GPU, on the real vLLM and ZeRO-3.
    device: Literal["cuda", "cpu"] = "cuda"
    learner_nodes: Count = 1  # The number of nodes that train.
    learner_gpus: Count = 8  # The number of GPUs on each node that trains.
    sampler_nodes: Count = 1  # The number of nodes that sample with vLLM.
    sampler_gpus: Count = 8  # The number of GPUs on each node that samples.
    tensor_parallel: Count = 1  # The number of GPUs of one vLLM replica.
    # The number of Ray actors that run episodes. It is raised if needed, so that each node with a
    # sandbox gets one.
    episode_workers: Count = 8
    # Only the nodes with this Ray resource run episodes. Unset: every node with a sandbox does.
    sandbox_resource: str | None = None
    gpu_memory_gb: Positive = 80  # The memory of one GPU, in GiB, which the memory plan assumes.
    # The host memory of a node that trains, in GiB. Unset: the memory plan does not check it.
    host_memory_gb: Positive | None = None
    # The share of the context window that a running episode fills on average. The memory plan uses
    # it to estimate how many episodes fit in the KV cache.
    kv_fill: Share = 0.5
    # The most seconds that a start-up, an update, a weight sync or a checkpoint may take.
    timeout: Positive = 7200
    # Seconds of silence after which a worker or a vLLM replica is replaced.
    heartbeat: Positive = 300
    # Whether the learner holds its weights in bfloat16. Unset: it does on GPUs, and not on CPUs.
    bf16: bool | None = None

    @property
    def in_bf16(self) -> bool:
        """Whether the learner's weights are in bfloat16: `bf16`, or its default for the device."""
        return self.device == "cuda" if self.bf16 is None else self.bf16


class PretrainConfig(Section):
    """The job `pretrain`, which makes the tiny starting models of the two quickstarts."""

    # Which practice tasks the model learns: `phases` for the quickstart, or `timing` for the timing
    # quickstart. `timing` starts from `policy.model`.
    kind: Literal["phases", "timing"] = "phases"
    steps: Count = 2000  # The number of updates.
    batch_size: Count = 32  # Practice tasks per update.
    learning_rate: Positive = 1e-3  # The peak learning rate, between a warm-up and a decay.


class ConversationConfig(Section, kw_only=True):
    """The keys that shape one conversation with the model."""

    # The agent's prompts: a name in configs/prompts/, or a file with the prompts that differ from
    # the default ones.
    prompts: str = "default"
    # The version of the default prompts, judge's protocol, task split and sampling settings. A
    # stored run resumes under its own edition. Edition 1 is that of release 0.1.
    edition: Annotated[int, Meta(ge=1, le=EDITION)] = EDITION
    # The context window and the compaction strategy.
    context: ContextConfig = field(default_factory=ContextConfig)
    limits: LimitsConfig = field(default_factory=LimitsConfig)  # The limits on one episode.
    prices: PricesConfig = field(default_factory=PricesConfig)  # The prices of the policy's tokens.
    # The model that compresses text for the strategy `guideline`, or for a strategy of your own.
    compressor: HelperConfig = field(default_factory=HelperConfig)
    judge: JudgeConfig = field(default_factory=JudgeConfig)  # The judge of the job `collect`.

    @property
    def compressor_prices(self) -> PricesConfig:
        """The compressor's own prices if it has any, and otherwise the policy's."""
        return self.compressor.prices if self.compressor.prices.are_set else self.prices


class RolloutConfig(ConversationConfig, kw_only=True):
    """The keys with which episodes are run and graded."""

    # The run folder, which holds all results. If it is empty, it is runs/ and the recipe's name.
    out: str = ""
    seed: int = 0  # The seed from which each episode's seed and the order of training are derived.
    # Whether the job runs in this process (`local`) or on a Ray cluster (`ray`).
    runtime: Literal["local", "ray"] = "local"
    concurrency: Count = 16  # How many episodes run at once, in each process that runs episodes.
    retries: Whole = 2  # How many more times an episode is tried after an infrastructure error.
    threads: Count | None = None  # The number of torch's CPU threads. Unset: torch chooses.
    # Your own grader, as `file.py:Name`. Unset: a task is graded by its tests or its answers.
    grader: str | None = None
    tasks: TasksConfig = field(default_factory=TasksConfig)  # The tasks to run.
    policy: PolicyConfig = field(default_factory=PolicyConfig)  # The model that acts.
    agent: AgentConfig = field(default_factory=AgentConfig)  # The agent's tools and loop.
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)  # Where commands run.
    images: ImagesConfig = field(default_factory=ImagesConfig)  # How images are obtained.
    cluster: ClusterConfig = field(default_factory=ClusterConfig)  # The nodes and GPUs to use.

    @property
    def plugins(self) -> list[str]:
        """The names of the users' own parts that a process needs to run episodes."""
        names = [*self.agent.tools, self.agent.loop, self.grader]
        return [n for n in (*names, self.context.strategy, self.sandbox.backend) if n and ":" in n]


class Config(RolloutConfig, kw_only=True):
    """A whole recipe. Only the jobs, and the readers of a stored run, see all of it."""

    # What to run. `collect` gathers trajectories that a judge corrects, `sft` and `grpo` train,
    # `evaluate` measures, `optimize` tunes a compressor's guideline, and `pretrain` makes the
    # quickstarts' starting models.
    job: Literal["collect", "sft", "grpo", "evaluate", "optimize", "pretrain"] = "evaluate"
    repeats: Count = 1  # Episodes per task, in collection and evaluation.
    # A hardware profile whose settings amend the recipe: a name in configs/hardware/, or a file.
    # Unset: the recipe stands as it is.
    hardware: str | None = None
    # The model that rewrites the compressor's guideline in the job `optimize`.
    optimizer: HelperConfig = field(default_factory=HelperConfig)
    optimize: OptimizeConfig = field(default_factory=OptimizeConfig)  # The job `optimize`.
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)  # The job `evaluate`.
    # The measurement of when to compact, in the job `evaluate`.
    timing: TimingConfig = field(default_factory=TimingConfig)
    sft: SftConfig = field(default_factory=SftConfig)  # The job `sft`.
    grpo: GrpoConfig = field(default_factory=GrpoConfig)  # The job `grpo`.
    # The update step and the checkpoints of SFT and GRPO.
    learner: LearnerConfig = field(default_factory=LearnerConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)  # Logging to Weights & Biases.
    pretrain: PretrainConfig = field(default_factory=PretrainConfig)  # The job `pretrain`.
    # The variants that an evaluation compares on the same tasks and seeds. Each has a name, and the
    # keys that it overrides.
    arms: dict[Name, dict[str, Any]] = {}
    # Jobs to run before this one. Each has a name and the keys that it overrides, and runs in the
    # folder `out`/NAME.
    stages: dict[Name, dict[str, Any]] = {}

    def __post_init__(self) -> None:
        if self.edition == 1:
            self.tasks.split_by, self.grpo.unsubmitted_reward = "rank", 1


class Mode(Struct, frozen=True):
    """What a job asks of its episodes and grades. It is no part of a recipe."""

    # Whether the episodes become training data. If so, a strategy may make no model calls of its
    # own, and the tests' time limit follows from the time that they take on the gold patch.
    trains: bool = False
    # Whether SWE-bench's own verdict is wanted, even if it takes a further run of the tests.
    official: bool = True
    network: bool = False  # Whether the tests have a network.


EVALUATION = Mode()
