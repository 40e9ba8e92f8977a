"""Makes the practice base model: a small vocabulary, and imitation of the demonstrator."""

import random
import re
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from tqdm import trange
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from autocompact.agent.tools import tool_schemas
from autocompact.config import Config
from autocompact.episode import Message, ToolCall, split_turns
from autocompact.files import find, read_text
from autocompact.formats.chat import ChatFormat
from autocompact.models import limit_threads
from autocompact.practice.demonstrator import demonstrate
from autocompact.practice.judge import summary
from autocompact.prompts import Prompts, load_prompts
from autocompact.tasks.practice import DOCUMENTS, FILLER, FILLER_WORDS, MODULES, practice_task
from autocompact.train.batch import Batch, Row
from autocompact.train.learner import LocalLearner

CONTROLS = ["<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"]
TOOLS = tool_schemas(compact=True)


def pretrain(config: Config) -> tuple[LocalLearner, ChatFormat]:
    torch.manual_seed(config.seed)
    limit_threads(config)
    prompts, settings = load_prompts(config.prompts), config.pretrain
    chat = ChatFormat(_tokenizer(prompts))
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4}
    tokens = {"vocab_size": len(chat.tokenizer), "bos_token_id": None, "eos_token_id": chat.end_id}
    arguments: dict[str, Any] = shape | tokens | {"num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(**arguments, tie_word_embeddings=True))
    learner = LocalLearner(model, config.learner)
    for step in (bar := trange(settings.steps, desc="pretrain")):
        done = step / settings.steps
        # Copying is learned only from short, flawless examples: filler and mistakes come slowly.
        filler = round(FILLER_WORDS * min(1, max(0, (done - 0.3) / 0.4)))
        numbers = range(step * settings.batch_size, (step + 1) * settings.batch_size)
        rows = [_row(chat, _conversation(n, filler, prompts), config) for n in numbers]
        rate = settings.learning_rate * min(1, (step + 1) / 50, 5 * (1 - done))
        result = learner.update(Batch(rows, sum(int(sum(row.weights)) for row in rows), rate))
        bar.set_postfix(loss=result["loss"], refresh=False)
    return learner, chat


def _conversation(number: int, filler: int, prompts: Prompts) -> list[Message]:
    task = practice_task("pretrain", number, filler)
    turns = demonstrate(task, random.Random(number), fallibility=filler / FILLER_WORDS)
    return prompts.opening(task.statement, True) + turns


def _row(chat: ChatFormat, conversation: list[Message], config: Config) -> Row:
    opening, turns = split_turns(conversation)
    ids = chat.opening(opening, TOOLS)
    weights = [0.0] * len(ids)
    for reply, *results in turns:
        written, read = chat.reply(reply), chat.after_reply(results) if results else []
        ids += written + read
        weights += [1.0] * len(written) + [0.0] * len(read)
    return Row(ids[: config.context.window], weights[: config.context.window])


def _tokenizer(prompts: Prompts) -> Any:
    """Names, numbers, filler words and the fixed phrases between them are one token each.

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
        parts = [chat.opening(opening, TOOLS)]
        parts += [ids for t in turns for ids in (chat.reply(t[0]), chat.after_reply(t[1:]))]
        for ids in parts:
            for stretch in re.split("|".join(map(re.escape, CONTROLS)), chat.decode(ids)):
                pieces |= {piece for piece, _ in splitter.pre_tokenize_str(stretch)}
    return build(pieces)
