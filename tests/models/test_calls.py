from contextlib import suppress

import pytest
from hypothesis import given, strategies as st
from support import SUBMIT, bash, play, tool_results

from autocompact.agent.scaffold import tool_schemas
from autocompact.episode import Message, ToolCall
from autocompact.models.formats.calls import MalformedCall, parse_hermes, parse_xml

TOOLS = tool_schemas(compact=True)
FIELDS = {"s": "string", "t": "string", "n": "integer", "b": "boolean"}
PROPERTIES = {key: {"type": kind} for key, kind in FIELDS.items()}
TYPED = [{"function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]
TAGS = ["<tool_call>", "</tool_call>", "<function=bash>", "</function>", "<parameter=command>"]
TAGS += ["</parameter>", "\n", " ", "\t", '"', "\\", "{", "}", "x", "<|im_end|>", "\r\n", "é"]
TRICKY = st.lists(st.sampled_from(TAGS), max_size=12).map("".join)


def xml(name, **arguments):
    body = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


async def test_a_call_without_its_opening_wrapper_runs_and_keeps_its_ids(tmp_path, qwen):
    text = "Listing.\n<function=bash>\n<parameter=command>\nls src\n</parameter>\n</function>\n</tool_call>"  # noqa: E501
    assert parse_xml(text, TOOLS) == ("Listing.", [bash("ls src")])
    episode, script = await play(tmp_path, qwen, [text, SUBMIT])
    assert "cannot access 'src'" in tool_results(episode)[0]
    assert episode.exchanges[0].reply.ids == script.ids(text)


@pytest.mark.parametrize("prose", ["use <functional> here", "a <tool_call> tag", "f(<function=g>)"])
def test_prose_is_no_call(prose):
    assert parse_xml(prose, TOOLS) == parse_hermes(prose, TOOLS) == (prose, [])


def test_one_newline_is_trimmed_at_each_end_and_nothing_else():
    [call] = parse_xml(xml("edit", new="\ttotal += 2\n"), TOOLS)[1]
    assert call.arguments == {"new": "\ttotal += 2\n"}


def test_a_closing_tag_inside_a_value_does_not_end_it():
    command = "grep -c '</parameter>' a.xml"
    assert parse_xml(xml("bash", command=command), TOOLS)[1] == [bash(command)]


@pytest.mark.parametrize(
    "text",
    [
        xml("bash", command="grep -c '</parameter>\n</function>' a.xml"),
        xml("bash", command="echo '</parameter>\n<parameter=command>'"),
        "<tool_call>\n<function=edit>\n<parameter=old>\na\n<parameter=new>\nb\n</parameter>\n</function>",
        "<tool_call>\n<function=bash>\n<parameter=command>\nls\n",
        '<tool_call>\n{"name": "bash"}\n</tool_call>',
    ],
)
def test_unclear_xml_is_a_format_error(text):
    with pytest.raises(MalformedCall):
        parse_xml(text, TOOLS)


def test_values_are_converted_by_the_schema():
    [call] = parse_xml(xml("f", s="null", t="007", n="12", b="True"), TYPED)[1]
    assert call.arguments == {"s": "null", "t": "007", "n": 12, "b": True}
    with pytest.raises(MalformedCall, match="`b` must be of type boolean"):
        parse_xml(xml("f", b="maybe"), TYPED)


@pytest.mark.parametrize("whole_call", [False, True])
async def test_a_reply_that_was_cut_off_runs_nothing(tmp_path, qwen, whole_call):
    text = "<tool_call>\n<function=bash>\n<parameter=command>\ntouch made"
    text += "\n</parameter>\n</function>\n</tool_call>" if whole_call else ""
    ids = qwen.tokenizer.encode(text)
    episode, _ = await play(tmp_path, qwen, [ids, SUBMIT], context={"reply_tokens": len(ids)})
    assert episode.exchanges[0].call.finish == "length"
    assert "cut off" in episode.context[3].content
    assert (episode.patch, tool_results(episode)) == (b"", ["Submitted."])


@pytest.mark.parametrize(
    "body",
    ['{"name": "bash", "arguments": {"command": }}', "[1]", '{"arguments": {}}', '{"a', "{" * 9],
)
def test_bad_hermes_json_is_a_format_error(body):
    with pytest.raises(MalformedCall):
        parse_hermes(f"<tool_call>\n{body}\n</tool_call>", TOOLS)


def test_a_call_inside_reasoning_does_not_run(qwen_thinking):
    thought = '<tool_call>\n{"name": "bash", "arguments": {"command": "rm a"}}\n</tool_call>'
    ids = qwen_thinking.reply(Message("assistant", "judge", "", (SUBMIT,), reasoning=thought))
    assert qwen_thinking.read(ids, TOOLS).calls == (SUBMIT,)


@given(values=st.lists(TRICKY, min_size=1, max_size=3))
def test_hermes_calls_survive_the_real_template(qwen_thinking, values):
    calls = [bash(value) for value in values]
    ids = qwen_thinking.reply(Message("assistant", "judge", "", tuple(calls)))
    assert list(qwen_thinking.read(ids, TOOLS).calls) == calls


@given(old=TRICKY, new=TRICKY)
def test_xml_gives_the_written_call_or_an_error_never_a_shortened_one(qwen, old, new):
    call = ToolCall("edit", {"old": old, "new": new})
    text = qwen.decode(qwen.reply(Message("assistant", "judge", "", (call,)))[:-1])
    try:
        assert parse_xml(text, TOOLS)[1] == [call]
    except MalformedCall:
        assert "parameter" in old + new


@given(text=TRICKY | st.text())
def test_parsers_raise_nothing_but_format_errors(text):
    for parse in (parse_xml, parse_hermes):
        with suppress(MalformedCall):
            assert all(isinstance(call, ToolCall) for call in parse(text, TOOLS)[1])
