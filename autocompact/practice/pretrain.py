"""Makes the practice models: builds a small vocabulary, and trains on a demonstrator's episodes."""

import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from tqdm import trange
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from autocompact.agent.scaffold import tool_schemas
from autocompact.config import Config
from autocompact.config.prompts import Prompts, load_prompts
from autocompact.episode import Message, ToolCall, ToolSchema, split_turns
from autocompact.jobs.identity import identity, record_run
from autocompact.jobs.recipe import Job
from autocompact.jobs.training import export_model
from autocompact.models.formats.chat import ChatFormat
from autocompact.models.formats.load import load_format
from autocompact.models.weights import limit_threads, read_model
from autocompact.practice.demonstrator import demonstrate, demonstrate_timing
from autocompact.practice.judge import summary
from autocompact.practice.tasks import (
    DOCUMENTS,
    FILLER,
    FILLER_WORDS,
    MODULES,
    practice_task,
    timing_task,
)
from autocompact.records.folder import TRAINING
from autocompact.rl.batch import Batch, Sample
from autocompact.tasks.task import Task
from autocompact.trainer.checkpoints import is_exported
from autocompact.trainer.learner import LocalLearner
from autocompact.utils.files import find, read_text
from autocompact.utils.stopping import check_cancelled

CONTROLS = ["<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"]
TOOLS = tool_schemas(compact=True)


def run(job: Job, tasks: Sequence[Task]) -> None:
    """Run `job=pretrain`, which leaves a practice model in the run folder."""
    config = job.config
    record_run(config, {TRAINING: identity(config)})
    if not is_exported(Path(config.out), config.pretrain.steps):
        learner, chat = _pretrain(config)
        export_model(config, learner, chat.tokenizer, config.pretrain.steps)


def _pretrain(config: Config) -> tuple[LocalLearner, ChatFormat]:
    torch.manual_seed(config.seed)
    limit_threads(config.threads)
    prompts, settings = load_prompts(config), config.pretrain
    timing = settings.kind == "timing"
    chat = ChatFormat(_tokenizer(prompts, timing))
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4}
    tokens = {"vocab_size": len(chat.tokenizer), "bos_token_id": None, "eos_token_id": chat.end_id}
    arguments: dict[str, Any] = shape | tokens | {"num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(**arguments, tie_word_embeddings=True))
    if timing:
        _inherit(model, chat, config)
    learner = LocalLearner(model, config.learner)
    for step in (bar := trange(settings.steps, desc="pretrain")):
        check_cancelled()
        done = step / settings.steps
        # Copying is learned only from short, flawless examples: filler and mistakes come slowly.
        filler = round(FILLER_WORDS * min(1, max(0, (done - 0.3) / 0.4)))
        numbers = range(step * settings.batch_size, (step + 1) * settings.batch_size)
        if timing:
            samples = [
                sample
                for number in numbers
                for sample in _timing_samples(chat, number, prompts, config)
            ]
        else:
            conversations = (_conversation(number, filler, prompts) for number in numbers)
            samples = [_sample(chat, each, TOOLS, config) for each in conversations]
        rate = settings.learning_rate * min(1, (step + 1) / 50, 5 * (1 - done))
        trained = sum(sum(sample.loss_mask) for sample in samples)
        result = learner.update(Batch(samples, trained, rate))
        bar.set_postfix(loss=result["loss"], refresh=False)
    return learner, chat


def _conversation(number: int, filler: int, prompts: Prompts) -> list[Message]:
    task = practice_task("pretrain", number, filler)
    turns = demonstrate(task, random.Random(number), fallibility=filler / FILLER_WORDS)
    return prompts.opening(task.statement, True) + turns


def _inherit(model: Any, chat: ChatFormat, config: Config) -> None:
    """Copy in the weights of `policy.model`, whose vocabulary is a subset of this model's."""
    weights = read_model(config.policy.model, torch.float32).state_dict()
    table, numbers = model.get_input_embeddings().weight.data, chat.tokenizer.get_vocab()
    for token, number in load_format(config.policy).tokenizer.get_vocab().items():
        table[numbers[token]] = weights["model.embed_tokens.weight"][number]
    model.load_state_dict(weights | {"model.embed_tokens.weight": table, "lm_head.weight": table})


def _timing_samples(
    chat: ChatFormat, number: int, prompts: Prompts, config: Config
) -> list[Sample]:
    task, has_tool = timing_task("pretrain", number), number % 4 > 0
    opening, tools = prompts.opening(task.statement, has_tool), tool_schemas(has_tool)
    segments = demonstrate_timing(task, random.Random(number), prompts, has_tool)
    samples = [_sample(chat, opening + segment, tools, config) for segment in segments]
    # If the first segment overflows the window, the episode would never reach the second.
    return samples if len(samples[0].ids) < config.context.window else samples[:1]


def _sample(
    chat: ChatFormat, conversation: list[Message], tools: list[ToolSchema], config: Config
) -> Sample:
    """Encode a conversation, with the replies in the loss mask, and cut it to the window."""
    opening, turns = split_turns(conversation)
    ids = chat.opening(opening, tools)
    mask = [0] * len(ids)
    for reply, *results in turns:
        written, read = chat.reply(reply), chat.after_reply(reply, results) if results else []
        ids += written + read
        mask += [1] * len(written) + [0] * len(read)
    return Sample(ids[: config.context.window], mask[: config.context.window])


def _tokenizer(prompts: Prompts, timing: bool) -> Any:
    """Build a tokenizer in which each name, number, filler word and fixed phrase is one token.

    Any other text falls back to bytes, so nothing that a command prints is lost.
    """
    words = rf"\b(?:{'|'.join(DOCUMENTS + MODULES)})\b| (?:{'|'.join(FILLER)})\b|\d+"
    splitter = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(rf"{words}|The limit is |\n#\n?"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )

    def build(pieces: set[str]) -> Any:
        ordered = sorted({*pre_tokenizers.ByteLevel.alphabet(), *pieces})
        vocabulary = {piece: index for index, piece in enumerate(ordered)}
        backend = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
        backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
        backend.add_special_tokens(CONTROLS)
        template = read_text(find("practice", "configs/templates", ".jinja"))
        return PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template
        )

    text = summary("10", MODULES[0])
    compaction = [
        Message("assistant", "judge", "", (ToolCall("compact"),)),
        Message("tool", "tool", prompts.compacting),
        Message("user", "harness", prompts.summary_request),
        Message("assistant", "judge", text),
        Message("user", "harness", prompts.carried_summary.replace("{summary}", text)),
    ]
    chat, pieces = ChatFormat(build(set())), set()
    for number in range(1000):
        conversation = _conversation(number, number % 4, prompts) + compaction
        opening, turns = split_turns(conversation)
        parts = [chat.opening(opening, tool_schemas(compact=not timing or number % 2 > 0))]
        parts += [ids for t in turns for ids in (chat.reply(t[0]), chat.after_reply(t[0], t[1:]))]
        for ids in parts:
            for stretch in re.split("|".join(map(re.escape, CONTROLS)), chat.decode(ids)):
                pieces |= {piece for piece, _ in splitter.pre_tokenize_str(stretch)}
    return build(pieces)
