"""Every key of a recipe, with its type and default.

The keys are grouped in sections. Three classes at the end collect them, each including the one
before: what one conversation needs, what many episodes need, and the whole recipe. Code takes the
smallest that serves it, so the type checker keeps it away from the other keys.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

# The version of our defaults that shape results: prompts, protocol, split and sampling.
EDITION = 2

type Count = Annotated[int, Meta(ge=1)]
type Whole = Annotated[int, Meta(ge=0)]
type Positive = Annotated[float, Meta(gt=0, le=1e12)]
type NotNegative = Annotated[float, Meta(ge=0, le=1e12)]
type Share = Annotated[float, Meta(gt=0, le=1)]
type Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]


class Section(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


def _choice(value: str, key: str, *built_in: str) -> str:
    """Return a built-in name in lower case, or a plug-in's name as it is."""
    if ":" not in value and (value := value.lower()) not in built_in:
        raise ValueError(f"`{key}` cannot be {value!r}: use {', '.join(built_in)}, or FILE.py:Name")
    return value


class TasksConfig(Section):
    """The filters apply in the order in which they stand here."""

    source: str = ""  # A name in envs/, a hub id, a file of rows, or `file.py:Name`.
    split: str | None = None  # Of a hub data set. Unset: the one in envs/, or else `test`.
    exclude: list[str] = []  # Leave these tasks out, unread.
    ids: list[str] | None = None  # Keep only these tasks.
    repos: list[str] | None = None  # Keep only these repositories, as `owner/name`.
    start: Whole = 0  # Keep the slice from this position, counted from 0,
    stop: Count | None = None  # up to this one, which is left out.
    sample: Count | None = None  # Keep so many, drawn at random.
    shuffle: bool = False  # Put them in a random order.
    sample_seed: int = 0  # For both.
    limit: Count | None = None  # Keep only the first so many.
    part: Literal["all", "train", "test"] = "all"  # Keep one side of a split by id,
    test_share: Annotated[float, Meta(gt=0, lt=1)] = 0.5  # with this share on the test side.
    split_by: Literal["id", "rank"] = "id"  # `rank` gives the exact share, but sides can change.
    held_out: list[str] = []  # Sources with which a training set may share no task.
    allow_overlap: bool = False  # Train on evaluation tasks, to test the machinery.
    validate: bool | None = None  # Drop tasks with an unsound reward. Unset: in training only.
    validation_repeats: Count = 3  # Times that the gold and the empty patch are each graded.


class PolicyConfig(Section):
    backend: Literal["local", "vllm", "chat"] = "local"
    model: str = ""  # A folder, a hub id, a name in configs/models/, or a server's model name.
    url: str | None = None  # The server's address, ending in /v1. Unset: the job starts vLLM.
    server_args: list[str] = []  # Further arguments for the `vllm serve` that the job starts.
    base: str | None = None  # Sizes the plan where the `model` folder is on the cluster alone.
    tokenizer: str | None = None  # Where to find the tokenizer, if not with the model.
    template: str | None = None  # A chat template to use in place of the model's own.
    api: Literal["chat", "responses"] = "chat"  # Which of OpenAI's APIs backend=chat speaks.
    api_key_env: str | None = None  # The variable with the key. Unset: only OpenAI gets one.
    temperature: NotNegative | None = None  # Unset: 1, or a chat API's own default.
    top_p: Share | None = None  # Unset: as for temperature.
    model_card: bool = False  # Fill unset sampling from configs/sampling/, if it has the model.
    request: dict[str, Any] = {}  # Merged into each request's body. See docs/models.md.
    timeout: Positive = 1800  # Seconds to wait for a reply, or for a rate limit or outage.
    batch_size: Count = 64  # Replies that the local backend samples together.
    cache_tokens: Count = 65536  # Size of the local backend's KV cache.

    @property
    def in_job(self) -> bool:
        """The job itself holds the weights."""
        return self.backend != "chat" and not self.url

    @property
    def sampling_temperature(self) -> float:
        return 1.0 if self.temperature is None else self.temperature

    @property
    def template_options(self) -> dict[str, Any]:
        return self.request.get("chat_template_kwargs") or {}

    @property
    def sampler_request(self) -> dict[str, Any]:
        """The fields of `request` for a sampler of token ids, which renders no template."""
        return {key: item for key, item in self.request.items() if key != "chat_template_kwargs"}


class ContextConfig(Section):
    strategy: str = "learned"  # A name in docs/strategies.md, or `file.py:Class`.
    window: Count = 32768  # No request's input plus output exceeds this.
    force_at: Count | None = None  # Compact so that no request's input exceeds this.
    keep_turns: Whole = 2  # Whole turns beside a summary; all that keep_last or masking spare.
    reply_tokens: Count | None = None  # Unset: a quarter of the window, at most 4,096.
    summary_tokens: Count | None = None  # Unset: an eighth of the window, at most 2,048.
    observation_tokens: Count | None = None  # Unset: a quarter of the window, at most 4,096.
    compactions_in_a_row: Count = 2  # One more, with no step between, ends the episode.
    show_usage: bool = False  # Tell the agent after each turn how full its context is.
    tail_guard: bool = False  # Skip an optional compaction that has too few steps left to pay.
    every: Count = 10  # interval, rubric: steps between summaries, or probes.
    rubric: str = "coding"  # rubric: a name in configs/rubrics/, or a file.
    probe_tokens: Count = 400  # rubric: of a verdict.
    backstop: Share = 0.3  # rubric: the share of the window at which a summary is forced.
    guideline: str = "default"  # guideline: a name in configs/guidelines/, or a file.
    compress: Literal["history", "observation"] = "history"  # guideline: which of them.
    history_tokens: Count = 4096  # guideline, llmlingua: a longer history is compressed.
    observation_threshold: Count = 1024  # guideline: so is a longer observation.
    keep_rate: Share = 0.3  # llmlingua: of the tokens.
    llmlingua_model: str = "microsoft/llmlingua-2-bert-base-multilingual-cased-meetingbank"
    retrieved_turns: Count = 4  # retrieval: beside the last.
    embedding_model: str = "sentence-transformers/all-MiniLM-L6-v2"  # retrieval
    options: dict[str, Any] = {}  # For a strategy of your own.

    def __post_init__(self) -> None:
        if ":" not in self.strategy:
            self.strategy = self.strategy.lower()

    @property
    def reply_limit(self) -> int:
        return self.reply_tokens or min(4096, self.window // 4)

    @property
    def may_compress(self) -> bool:
        """The strategy may call the compressor."""
        return self.strategy == "guideline" or ":" in self.strategy

    @property
    def summary_limit(self) -> int:
        return self.summary_tokens or min(2048, self.window // 8)

    @property
    def observation_limit(self) -> int:
        return self.observation_tokens or min(4096, self.window // 4)


class AgentConfig(Section):
    """The agent's tools, and the loop that runs them."""

    tools: list[str] = []  # Further tools, each as `file.py:Name`.
    loop: str | None = None  # An agent of your own, as `file.py:Name`. Unset: the built-in one.


class LimitsConfig(Section):
    steps: Count = 100  # Turns of an episode; one that only calls compact() is free.
    tokens: Count | None = None  # Tokens that the model may write in an episode.
    seconds: Positive = 7200  # Time spent in an episode's commands.
    usd: Positive | None = None  # The reply that takes the modelled cost past this is not acted on.
    command_seconds: Positive = 120
    test_seconds: Positive = 1800


class SandboxConfig(Section):
    # `docker`, `bubblewrap`, `apptainer`, or your own as `file.py:Name`. `auto` is Docker for a
    # task that names an image, and bubblewrap for the others.
    backend: str = "auto"
    cpus: Count = 2  # Also the number of BLAS threads.
    memory_gb: Annotated[float, Meta(ge=0.125, le=1e6)] = 8  # In GiB; also the largest file.
    processes: Annotated[int, Meta(ge=32, le=4_000_000)] = 2048  # Threads count too.

    def __post_init__(self) -> None:
        self.backend = _choice(self.backend, "backend", "auto", "docker", "bubblewrap", "apptainer")

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gb * 2**30)


class ImagesConfig(Section):
    """How images and environments are obtained. Credentials are those of `docker login`."""

    mirror: str | None = None  # HOST[:PORT][/PREFIX], asked in place of Docker Hub.
    archives: str | None = None  # A tar file from `docker save`, or a folder of them.
    parallel: Count = 4  # Pulls and builds at once.
    patience: NotNegative = 21600  # Seconds for which a registry's pull limit is waited out.
    size_gb: NotNegative | None = None  # Disk that an image adds. Unset: 1, or 3 if unpacked.
    reserve_gb: NotNegative = 5  # Disk that must stay free.


class PricesConfig(Section):
    """USD per million tokens."""

    preset: str | None = None  # A name in configs/prices/, or a file. The keys below amend it.
    input: NotNegative = 0
    cached: NotNegative | None = None  # Unset: a fifth of the input price.
    output: NotNegative = 0
    source: str = ""  # Whose prices they are,
    date: str = ""  # and when they were read.

    @property
    def cached_rate(self) -> float:
        return self.input / 5 if self.cached is None else self.cached

    @property
    def are_set(self) -> bool:
        return bool(self.input or self.output)


class HelperConfig(PolicyConfig):
    """A compressor or an optimizer. With no `model`, the policy does its work."""

    window: Count = 32768  # A longer input loses its middle.
    reply_tokens: Count | None = None  # Unset: a quarter of the window, at most 4,096.
    prices: PricesConfig = field(default_factory=PricesConfig)  # Unset: the policy's.

    @property
    def reply_limit(self) -> int:
        return self.reply_tokens or min(4096, self.window // 4)


class OptimizeConfig(Section):
    candidates: Count = 5  # Guidelines sampled in each of the two steps.
    episodes: Count = 20  # The most that the optimizer studies in a step.
    prompts: str = "default"  # The optimizer's: a name in configs/optimizer/, or a file.


class EvaluationConfig(Section):
    """A finished run may be run again with other values. That calls no model."""

    # In USD. Unset: the published six, and others that span what the episodes cost.
    budgets: Annotated[tuple[Positive, ...], Meta(max_length=100)] | None = None
    gold: bool = True  # Grade each gold and empty patch, to show tasks that cannot be won or lost.
    network: bool = False  # The tests have a network, as in the official harness. It is fixed.
    official: bool = False  # Rescore the predictions with the unmodified SWE-bench harness.
    difficulty_from: str | None = None  # Bin tasks by this other run. Unset: by their labels.
    reference: str | None = None  # An arm. Each other's solve rate is given as a share of its.
    pairs: bool = False  # Export what the compressor wrote in solved episodes, for SFT.


class TimingConfig(Section):
    """Measures what compacting is worth, with the evaluation's top-level policy."""

    after_steps: list[Count] = []  # Episodes are forked after each of these. Empty: not measured.
    continuations: Annotated[int, Meta(ge=2, multiple_of=2)] = 8  # Of each kind, at each fork.
    fixed: str | None = None  # The arm that is the fixed schedule. Unset: the best single step.


class JudgeConfig(Section):
    model: str = ""  # The model's id at its endpoint.
    api: Literal["responses", "chat", "terminal"] = "responses"  # `terminal` asks you.
    rules: str | None = None  # In place of those: `package.module:Class` or `file.py:Class`.
    url: str | None = None  # The server's address, ending in /v1. Unset: OpenAI's.
    api_key_env: str | None = None  # The variable with the key. Unset: only OpenAI gets one.
    protocol: str = "protocol"  # A name in judge/, or a file.
    continuation_turns: Whole = 2  # Actions after a compaction that the judge may correct.
    max_tokens: Count = 4096  # Of a reply, with its reasoning. Doubled after a cut reply.
    attempts: Annotated[int, Meta(ge=1, le=8)] = 3  # Requests for one valid verdict.
    temperature: NotNegative | None = None  # Unset: not sent.
    reasoning_effort: str | None = None  # Unset: not sent.
    request: dict[str, Any] = {}  # Merged into each request's body. See docs/models.md.
    timeout: Positive = 900  # Seconds to wait for a reply, or for a rate limit or outage.
    prices: PricesConfig = field(default_factory=PricesConfig)
    max_usd: NotNegative | None = None  # The job stops before its judge can cost more.

    @property
    def kind(self) -> Literal["rules", "terminal", "model"]:
        return "rules" if self.rules else "terminal" if self.api == "terminal" else "model"


class SftConfig(Section):
    data: str = ""  # A collection's run folder, or a JSONL or Parquet file of examples.
    epochs: Count = 2
    batch_size: Count = 8  # Examples (segments) per update.
    learning_rate: Positive = 5e-7
    loss: Literal["trajectory", "corrections"] = "trajectory"
    max_tokens: Count | None = None  # Of an example. Unset: the model's own limit.
    too_long: Literal["refuse", "skip"] = "refuse"  # Either way they are named, and never cut.
    validation: Annotated[float, Meta(ge=0, lt=1)] = 0  # The share of tasks kept for validation.
    validate_every: Count = 25  # Updates between validation losses.
    check_tasks: Whole = 0  # Held-out tasks on which the trained model's compaction is measured.


class GrpoConfig(Section):
    steps: Count | None = None  # Updates; unset: as many as the epochs fill.
    epochs: Count | None = None  # Passes over the tasks; unset: one, or what `steps` needs.
    group_size: Annotated[int, Meta(ge=2)] = 8
    batch_size: Count = 64  # Groups per update.
    learning_rate: Positive = 1e-6
    max_staleness: Whole = 1  # Updates by which a trained token's weights may lag.
    # The policy gradient as a `token_mean` or an `episode_mean`, or your own as `file.py:Name`.
    loss: str = "token_mean"
    reward: str | None = None  # Your own function of the episode, as `file.py:Name`.
    # A floor under the standard deviation that divides a group's advantages. Unset: none, or with
    # `cost_weight` the least that a group with mixed outcomes has.
    min_std: NotNegative | None = None
    mask_unfinished: bool = False  # Episodes that did not submit count only in the baseline.
    unsubmitted_reward: Annotated[float, Meta(ge=0, le=1)] = 1  # For a fix that was not submitted.
    kl: NotNegative = 0  # The weight of a KL term towards the starting model.
    cost_weight: NotNegative = 0  # The reward loses so much for each USD of modelled cost.
    max_tokens: Count | None = None  # Training ends once its batches hold so many sampled tokens.
    eval_share: Annotated[float, Meta(ge=0, lt=1)] = 0  # Of the tasks: evaluated, never trained on.
    eval_every: Count = 10  # Updates between evaluations.
    max_gap: Positive = 0.25  # Between sampler and learner, in nats per token. More stops the run.
    max_error_rate: Annotated[float, Meta(gt=0, lt=1)] = 0.25  # Of recent episodes. So does more.
    stall_seconds: Positive = 14400  # So long with no group ending stops the run.

    def __post_init__(self) -> None:
        self.loss = _choice(self.loss, "loss", "token_mean", "episode_mean")


class LearnerConfig(Section):
    micro_batch_tokens: Count = 32768  # Per pass, a shared prefix once. A longer row goes alone.
    max_grad_norm: Positive = 1.0
    gradient_checkpointing: bool = True
    kept_gb: NotNegative | None = None  # Attention outputs not recomputed. Unset: 15% of memory.
    packing: bool = True  # Off: the plain path, which is transformers' own, one row at a time.
    gpu_kernels: bool = False  # Attend in blocks, by cuDNN or flash. See docs/performance.md.
    compile: bool = False  # The layers, with torch.compile.
    checkpoint_every: Count = 10  # Updates between checkpoints.
    keep_checkpoints: Count = 2
    offload_optimizer: bool = False  # On Ray: keep the optimizer and gradients in host memory.
    lora_rank: Count | None = None  # Train LoRA adapters of this rank, and no other weights.
    lora_alpha: Positive | None = None  # Unset: twice the rank.


class WandbConfig(Section):
    """The key and the mode come from W&B's own variables, WANDB_API_KEY and WANDB_MODE."""

    project: str | None = None  # Unset: nothing is sent.
    entity: str | None = None
    name: str | None = None  # Unset: the run folder's.


class ClusterConfig(Section):
    device: Literal["cuda", "cpu"] = "cuda"  # `cpu` rehearses, with the real vLLM and ZeRO-3.
    learner_nodes: Count = 1
    learner_gpus: Count = 8  # Per node.
    sampler_nodes: Count = 1
    sampler_gpus: Count = 8  # Per node.
    tensor_parallel: Count = 1  # GPUs per vLLM replica.
    episode_workers: Count = (
        8  # Actors that run episodes. Each node with a sandbox gets one or more.
    )
    sandbox_resource: str | None = None  # Only nodes with this Ray resource run episodes.
    gpu_memory_gb: Positive = 80  # In GiB, for the plan.
    host_memory_gb: Positive | None = None  # Of a learner node. Unset: the plan does not check it.
    kv_fill: Share = 0.5  # Of the window, in a running episode's mean.
    timeout: Positive = 7200  # Seconds for a start, an update, a weight sync or a checkpoint.
    heartbeat: Positive = 300  # Seconds of silence after which a worker or replica is replaced.
    bf16: bool | None = None  # For the learner's weights. Unset: on GPUs.

    @property
    def in_bf16(self) -> bool:
        return self.device == "cuda" if self.bf16 is None else self.bf16


class PretrainConfig(Section):
    kind: Literal["phases", "timing"] = "phases"  # Of tasks. `timing` starts from policy.model.
    steps: Count = 2000
    batch_size: Count = 32
    learning_rate: Positive = 1e-3


class ConversationConfig(Section, kw_only=True):
    """The keys that shape one conversation with the model."""

    prompts: str = "default"  # A name in configs/prompts/, or a file with the keys that differ.
    # The version of our default prompts, protocol, split and sampling. A stored run keeps its own.
    edition: Annotated[int, Meta(ge=1, le=EDITION)] = EDITION
    context: ContextConfig = field(default_factory=ContextConfig)
    limits: LimitsConfig = field(default_factory=LimitsConfig)
    prices: PricesConfig = field(default_factory=PricesConfig)
    compressor: HelperConfig = field(default_factory=HelperConfig)
    judge: JudgeConfig = field(default_factory=JudgeConfig)

    @property
    def compressor_prices(self) -> PricesConfig:
        """The compressor's own prices if it has any, and otherwise the policy's."""
        return self.compressor.prices if self.compressor.prices.are_set else self.prices


class RolloutConfig(ConversationConfig, kw_only=True):
    """The keys with which episodes are run and graded."""

    out: str = ""  # The run folder. Unset: runs/ and the recipe's name.
    seed: int = 0  # Every episode's seed, and every shuffle, is derived from it.
    runtime: Literal["local", "ray"] = "local"  # Run in this process, or on a Ray cluster.
    concurrency: Count = 16  # Episodes at once, in each process that runs them.
    retries: Whole = 2  # Further tries of an episode after an infrastructure error.
    threads: Count | None = None  # torch's CPU threads.
    grader: str | None = None  # Your own, as `file.py:Name`. Unset: the task's tests or answers.
    tasks: TasksConfig = field(default_factory=TasksConfig)
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    agent: AgentConfig = field(default_factory=AgentConfig)
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)
    images: ImagesConfig = field(default_factory=ImagesConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)

    @property
    def plugins(self) -> list[str]:
        """The names of the users' own parts that a process needs to run episodes."""
        names = [*self.agent.tools, self.agent.loop, self.grader]
        return [n for n in (*names, self.context.strategy, self.sandbox.backend) if n and ":" in n]


class Config(RolloutConfig, kw_only=True):
    """A whole recipe. Only the jobs, and the readers of a stored run, see all of it."""

    # What to run. `pretrain` makes the practice models.
    job: Literal["collect", "sft", "grpo", "evaluate", "optimize", "pretrain"] = "evaluate"
    repeats: Count = 1  # Episodes per task, in collection and evaluation.
    hardware: str | None = None  # A name in configs/hardware/, or a file: it amends the recipe.
    optimizer: HelperConfig = field(default_factory=HelperConfig)
    optimize: OptimizeConfig = field(default_factory=OptimizeConfig)
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)
    timing: TimingConfig = field(default_factory=TimingConfig)
    sft: SftConfig = field(default_factory=SftConfig)
    grpo: GrpoConfig = field(default_factory=GrpoConfig)
    learner: LearnerConfig = field(default_factory=LearnerConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    pretrain: PretrainConfig = field(default_factory=PretrainConfig)
    arms: dict[Name, dict[str, Any]] = {}  # What each evaluated arm overrides.
    stages: dict[Name, dict[str, Any]] = {}  # Jobs to run first, each in `out`/NAME.

    def __post_init__(self) -> None:
        if self.edition == 1:
            self.tasks.split_by, self.grpo.unsubmitted_reward = "rank", 1


class Mode(Struct, frozen=True):
    """What a job asks of its episodes and grades. It is no part of a recipe."""

    # The episodes become training data. So a strategy may make no model calls of its own, and
    # tests get a time limit that follows the gold patch's time.
    trains: bool = False
    official: bool = True  # SWE-bench's own verdict is worth a further run of the tests.
    network: bool = False  # The tests have a network.


EVALUATION = Mode()
