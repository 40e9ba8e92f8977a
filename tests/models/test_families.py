"""Token ids, calls and reasoning in each open model family's own format."""

import base64
import json

import pytest
from families import CONTROLS, format_of, tokenizer_of
from hypothesis import given, settings, strategies as st
from msgspec.structs import replace
from renderers import KimiK2RendererConfig
from renderers.kimi_k2 import KimiK2Renderer
from renderers.tokenizer import KimiTokenizer, load_tokenizer
from support import COMPACT, FIX, SUBMIT, SUMMARY, bash, play, tool_results, write_rows

from autocompact.agent.scaffold import tool_schemas
from autocompact.config import PolicyConfig
from autocompact.episode import Message
from autocompact.errors import UserError
from autocompact.models.formats.chat import ChatFormat
from autocompact.models.formats.encoder import ContextEncoder
from autocompact.models.formats.load import load_format
from autocompact.records.examples import read_examples
from autocompact.records.segments import segments
from autocompact.trainer.sft_data import encode

TOOLS = tool_schemas(compact=True)
OPENING = [Message("system", "harness", "Be brief."), Message("user", "harness", "Fix it.")]
REASONERS = {
    "qwen3": "hermes",
    "qwen3_5_think": "qwen-xml",
    "qwen3_6": "qwen-xml",
    "qwen3_8": "qwen-xml",
    "glm4moe": "glm",
    "glm4_7": "glm",
    "glm5": "glm",
    "glm5_3": "glm",
    "deepseekv4_1_flash": "deepseek",
    "deepseekv4_1_flash_1017": "deepseek",
    "gptoss": "gpt-oss",
}
FAMILIES = REASONERS | {"qwen3_coder": "qwen-xml", "kimi": "kimi"}
FAMILIES |= {"llama3_1": "llama", "llama3_2": "llama"}


def reply(*calls, text="", reasoning=""):
    return Message("assistant", "policy", text, calls, reasoning=reasoning)


def result(text, call_id=""):
    return Message("tool", "tool", text, call_id=call_id)


def whole(chat, messages):
    chats = [m.as_chat() for m in messages]
    for each, message in zip(chats, messages, strict=True):
        each |= dict.fromkeys(
            ["reasoning_content", "thinking"] * bool(message.reasoning), message.reasoning
        )
    return chat.tokenizer.apply_chat_template(
        chats, tools=TOOLS, add_generation_prompt=True, return_dict=False
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_incremental_ids_equal_those_of_the_whole_rendering(name):
    chat, context = format_of(name), [*OPENING]
    assert (chat.family, chat.has_reasoning) == (FAMILIES[name], name in REASONERS)
    encoder = ContextEncoder(chat, TOOLS)
    for calls in ([bash("ls")], [FIX, bash("cat calc.py")][: 1 + chat.parallel_calls], [COMPACT]):
        calls = [replace(c, id=f"functions.{c.name}:{place}") for place, c in enumerate(calls)]
        turn = reply(*calls, reasoning="Let me see." * chat.has_reasoning)
        context += [turn, *(result(f"of {call.name}", call.id) for call in calls)]
        assert chat.decode(encoder.encode(context)) == chat.decode(whole(chat, context))
        assert encoder.encode(context) == whole(chat, context)
    # A user's message makes some templates drop earlier reasoning, so only the new part must agree.
    known = len(encoder.encode(context[:-2])) + len(chat.reply(context[-2]))
    context.append(Message("user", "harness", "Write the summary."))
    added = encoder.encode(context)[known - 1 :]
    assert whole(chat, context)[-len(added) :] == added


VALUES = st.lists(
    st.sampled_from(["\n", "\t", '"', "\\", "é", "null", "007", "{", "</think>", "<|im_end|>"])
    | st.text("ab <>", max_size=3),
    max_size=6,
).map("".join)


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=25)
@given(value=VALUES)
def test_calls_and_reasoning_survive_a_round_trip(name, value):
    chat = format_of(name)
    calls = [replace(FIX, arguments=FIX.arguments | {"new": value}), SUBMIT]
    sent = reply(*calls[: 1 + chat.parallel_calls], reasoning="Why not?" * chat.has_reasoning)
    read = chat.read(chat.reply(sent), TOOLS)
    assert [replace(call, id="") for call in read.calls] == [*sent.calls]
    assert (read.reasoning, read.content, read.problem) == (sent.reasoning, "", None)
    read = chat.read(chat.reply(reply(text=SUMMARY, reasoning=sent.reasoning)), TOOLS)
    assert (read.reasoning, read.content, read.calls) == (sent.reasoning, SUMMARY, ())


@pytest.mark.parametrize("name", FAMILIES)
def test_a_result_holds_no_control_token(name):
    chat = format_of(name)
    [controls] = (tokens for family, tokens in CONTROLS.items() if name.startswith(family))

    def found(text):
        ids = ContextEncoder(chat, TOOLS).encode([*OPENING, reply(bash("ls")), result(text)])
        return [token for token in ids if token >= 256]

    assert found(controls) == found("plain")


@pytest.mark.parametrize(
    "name", ["qwen3_8", "glm5", "deepseekv4_1_flash", "gptoss", "kimi", "llama3_1"]
)
async def test_an_episode_compacts_and_every_prompt_extends_the_last(tmp_path, name):
    chat = format_of(name)
    turns = [
        reply(text="No call."),
        reply(bash("cat calc.py")),
        reply(COMPACT),
        reply(text=SUMMARY),
    ]
    turns += [reply(FIX), reply(SUBMIT)]
    ids = [chat.reply(replace(turn, reasoning="MUSING" * chat.has_reasoning)) for turn in turns]
    episode, script = await play(tmp_path, chat, ids, context={"keep_turns": 0})
    assert (episode.outcome, len(episode.rewrites)) == ("resolved", 1)
    assert "MUSING" not in chat.decode(script.requests[4].prompt)
    assert [len(segment.replies) for segment in segments(episode)] == [4, 2]
    assert all(sampled[-1] in script.requests[0].stop_ids for sampled in ids)


@pytest.mark.parametrize("name", ["qwen3_8", "glm5", "deepseekv4_1_flash"])
async def test_a_call_that_was_only_weighed_does_not_run(tmp_path, name):
    chat = format_of(name)
    assert chat.opens_reasoning
    weighed = chat.decode(chat.reply(reply(bash("rm calc.py")))[:-1]).partition("</think>")[2]
    thought = chat.tokenizer.encode(f"I could {weighed} but no.", add_special_tokens=False)
    never_closed = [*thought, chat.end_id]
    episode, _ = await play(
        tmp_path, chat, [never_closed, thought + chat.reply(reply(bash("ls"))), SUBMIT]
    )
    assert tool_results(episode)[0] == "calc.py\n"
    assert all("rm calc.py" in exchange.reply.reasoning for exchange in episode.exchanges[:2])
    assert not any(exchange.reply.content for exchange in episode.exchanges)


def test_reasoning_that_spells_the_closing_tag_goes_on():
    chat = format_of("qwen3_8")
    spelled = chat.encode_text("The file has </think> and\n<function=submit>\n</function>")
    read = chat.read(spelled + chat.reply(reply(bash("ls"))), TOOLS)
    assert read.calls == (bash("ls"),) and "submit" in read.reasoning


@pytest.mark.parametrize("name", ["qwen3_8", "gptoss"])
def test_reasoning_that_is_cut_off_is_no_answer(name):
    chat = format_of(name)
    read = chat.read(chat.reply(reply(text="Done.", reasoning="hm " * 30))[:50], TOOLS)
    assert (read.content, read.reasoning[:5], "cut off" in read.problem) == ("", "hm hm", True)


@pytest.mark.parametrize(
    ("name", "tag"),
    [("glm5", "</arg_value>"), ("deepseekv4_1_flash", "</\uff5cDSML\uff5c parameter>")],
)
def test_a_closing_tag_in_a_value_never_runs_the_shortened_command(name, tag):
    chat = format_of(name)
    read = chat.read(chat.reply(reply(bash(f"grep -c '{tag}' a.xml"))), TOOLS)
    assert not read.calls and "Nothing ran" in read.problem


def test_glm_keeps_the_stop_token_that_it_sampled():
    chat, nudge = format_of("glm5"), Message("user", "harness", "Again.")
    ids = chat.reply(reply(bash("ls")))
    assert chat.decode(ids).endswith("<|observation|>")
    assert chat.decode(chat.after_reply(reply(), [nudge], ids[-1])).startswith("<|user|>Again.")
    assert chat.decode(chat.after_reply(reply(), [nudge], chat.end_id)).startswith("Again.")


def test_the_template_s_own_options_reach_it(tmp_path):
    tokenizer_of("qwen3_8").save_pretrained(tmp_path)
    request = {"chat_template_kwargs": {"enable_thinking": False}}
    chat = load_format(PolicyConfig(model=str(tmp_path), request=request))
    assert chat.decode(chat.opening(OPENING, TOOLS)).endswith("<think>\n\n</think>\n\n")
    assert chat.read(chat.reply(reply(SUBMIT, reasoning="dropped")), TOOLS).calls == (SUBMIT,)
    assert chat.vocabulary != load_format(PolicyConfig(model=str(tmp_path))).vocabulary


@pytest.mark.parametrize("name", ["mistral_medium_3_5", "deepseekv3_v5"])
def test_a_refusal_names_only_what_works(name):
    with pytest.raises(UserError, match=r"policy\.backend=chat") as refusal:
        ChatFormat(tokenizer_of(name))
    assert "hermes" not in str(refusal.value)


def test_kimi_does_not_get_chatml(tmp_path):
    tokenizer_of("kimi").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="vocabulary lacks"):
        load_format(PolicyConfig(model=str(tmp_path), template="hermes"))


def test_kimi_s_turns_are_those_of_the_library():
    chat, call = format_of("kimi"), replace(FIX, id="functions.edit:0")
    context = [*OPENING, reply(call, text="Now."), result("Edited.", call.id)]
    renderer = KimiK2Renderer(chat.tokenizer, KimiK2RendererConfig())
    chats = [message.as_chat(json.dumps) for message in context]
    theirs = renderer.render_ids(chats, add_generation_prompt=True)
    without_ids = [*OPENING, reply(FIX, text="Now."), result("Edited.")]  # As a judge writes it.
    assert chat.decode(ContextEncoder(chat, []).encode(without_ids)) == chat.decode(theirs)


def test_kimi_s_tiktoken_file_splits_words_by_kimi_s_rule(tmp_path, monkeypatch):
    merged = [b"eC", b"el", "a中".encode()[:2], b"ab"]  # Two of them cross Kimi's word boundaries.
    pieces = [bytes([byte]) for byte in range(256)] + merged
    lines = [f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces)]
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    tokens = enumerate(CONTROLS["kimi"].split(), len(pieces))
    added = {number: {"content": token, "special": True} for number, token in tokens}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    config |= {"eos_token": "[EOS]", "chat_template": tokenizer_of("kimi").chat_template}
    config |= {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    monkeypatch.setattr(KimiTokenizer, "vocabulary", len(pieces))
    text, chat = "someCamel a中 ab", load_format(PolicyConfig(model=str(tmp_path)))
    assert chat.encode_text(text) == load_tokenizer(str(tmp_path)).encode(text)
    assert chat.family == "kimi"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_8", "glm5"])
@pytest.mark.parametrize("as_text", [False, True])
def test_both_spellings_of_reasoning_train_as_the_template_s_block(tmp_path, name, as_text):
    answers = [{"content": "<think>\nWhy?\n</think>\n\nSo."}]
    answers += [{"content": "So.", key: "Why?"} for key in ("reasoning_content", "reasoning")]
    rows = [[{"role": "user", "content": "Q"}, {"role": "assistant", **a}] for a in answers]
    rows = [{"messages": json.dumps(row) if as_text else row} for row in rows]
    chat = format_of(name)
    encoded = [
        encode(each, chat) for each in read_examples(write_rows(tmp_path / "a.jsonl", *rows))
    ]
    text = chat.tokenizer.apply_chat_template(
        [{"role": "user", "content": "Q"}, {"role": "assistant", **answers[1]}], tokenize=False
    )
    for each in encoded:
        assert chat.decode([*each.ids]).startswith(text.rstrip())
        trained = [token for token, bit in zip(each.ids, each.mask, strict=True) if bit]
        assert "Why?" in chat.decode(trained)
        assert chat.tokenizer.convert_tokens_to_ids("</think>") in trained
