"""Each model family's real chat template, over a byte-level vocabulary with its control tokens."""

from functools import cache
from importlib.metadata import distribution

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from autocompact.models.formats.chat import ChatFormat

THINK, CALL = "<think> </think>", "<tool_call> </tool_call> <tool_response> </tool_response>"
# The first token of each is the tokenizer's end token.
CONTROLS = {
    "qwen": f"<|im_end|> <|im_start|> <|endoftext|> {THINK} {CALL}",
    "glm": "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|> "
    f"{THINK} {CALL} <arg_key> </arg_key> <arg_value> </arg_value>",
    "deepseek": "<!end_of_sentence!> <!begin_of_sentence!> <!System!> <!User!> <!Assistant!> "
    f"!DSML! {THINK}".translate({ord("!"): "\uff5c", ord("_"): "\u2581"}),
    "kimi": "[EOS] <|im_end|> <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|> "
    "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
    "<|tool_call_argument_begin|> <|tool_call_end|>",
    "gptoss": "<|return|> <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>",
    "llama": "<|eot_id|> <|begin_of_text|> <|start_header_id|> <|end_header_id|> <|eom_id|> "
    "<|python_tag|>",
    "mistral": "</s> <s> [INST] [/INST] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] "
    "[AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [THINK] [/THINK]",
}
# trl has no template of Kimi's. This one is ours, and a test holds it to `renderers`.
KIMI = """
{%- if tools %}<|im_system|>tool_declare<|im_middle|>
{{- tools | tojson(separators=(",", ":")) }}<|im_end|>{% endif %}
{%- for m in messages %}
{{- "<|im_" ~ (m.role if m.role in ("user", "assistant") else "system") ~ "|>" ~ m.role }}
{{- "<|im_middle|>" ~ ("## Return of " ~ m.tool_call_id ~ "\\n" if m.role == "tool" else "") }}
{{- m.content }}
{%- for call in m.tool_calls or [] %}
{{- "<|tool_calls_section_begin|>" * loop.first ~ "<|tool_call_begin|>" ~ call.id }}
{{- "<|tool_call_argument_begin|>" }}{{ call.function.arguments | tojson }}
{{- "<|tool_call_end|>" ~ "<|tool_calls_section_end|>" * loop.last }}
{%- endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"""


def tokenizer_of(name):
    """`name` is `kimi`, or that of a template in the trl package."""
    [controls] = (tokens.split() for family, tokens in CONTROLS.items() if name.startswith(family))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: place for place, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(controls)
    path = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=controls[0],
        bos_token=controls[1],
        chat_template=KIMI if name == "kimi" else path.read_text(),
    )


@cache
def format_of(name, **options):
    return ChatFormat(tokenizer_of(name), options=options)
