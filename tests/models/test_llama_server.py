"""An evaluation against a real llama-server that serves SmolLM2."""

import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support import ROOT, needs, read_json, task_row, write_rows

from autocompact.cli import main
from autocompact.records.folder import read_episodes


def convert(folder, path):
    import gguf

    config, words = read_json(folder / "config.json"), read_json(folder / "tokenizer.json")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    tokens = sorted(words["model"]["vocab"], key=words["model"]["vocab"].get)
    controls, kinds = {token["content"] for token in words["added_tokens"]}, gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in controls else kinds.NORMAL for t in tokens])
    writer.add_token_merges(words["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, not halves.
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        tensor = tensor.half() if tensor.ndim == 2 else tensor.float()
        writer.add_tensor(names.get_name(name, (".weight",)), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def llama_server(smollm, tmp_path):
    needs(shutil.which("llama-server"), "llama-server is not on PATH")
    convert(Path(smollm), tmp_path / "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = (
        f"llama-server --offline --host 127.0.0.1 --port {port} -c 4096 -np 1 -t 1 --jinja".split()
    )
    command += ["-m", tmp_path / "model.gguf"]
    command += ["--chat-template-file", ROOT / "configs/templates/hermes.jinja"]
    with subprocess.Popen(command) as server:
        try:
            for _ in range(300):
                assert server.poll() is None
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


@pytest.mark.slow
def test_an_evaluation_runs_against_llama_server(llama_server, tmp_path):
    tasks = write_rows(tmp_path / "tasks.jsonl", task_row(), task_row(instance_id="again"))
    words = [f"out={tmp_path}/run", f"tasks.source={tasks}", "limits.steps=5", "prices.input=1"]
    words += [f"policy={{backend: chat, model: smollm, url: '{llama_server}', temperature: 0.7}}"]
    words += ["context={window: 2048, reply_tokens: 64, summary_tokens: 48}", "concurrency=1"]
    words += ["arms={plain: {}, forced: {context: {strategy: threshold, force_at: 1500}}}"]
    words += ["arms.rubric.context={strategy: rubric, every: 3, backstop: 1, probe_tokens: 40}"]
    words += ["arms.guideline.context={strategy: guideline, history_tokens: 200}"]
    words += ["arms.twice.context={strategy: interval, every: 2}", "policy.request.top_k=20"]
    words += ["compressor.reply_tokens=40"]
    assert main(["run", "evaluate", *words]) == 0
    for arm in read_json(tmp_path / "run/summary.json")["arms"].values():
        assert (arm["episodes"], arm["errors"]) == (2, 0)
        assert min(arm["cost_usd"], arm["billed_usd"]) > 0
    for episode in read_episodes(tmp_path / "run"):
        usages = [exchange.call.usage for exchange in episode.exchanges]
        assert all(
            0 < usage.output <= 64 and usage.input + usage.output <= 2048 for usage in usages
        )
        assert episode.start.arm != "twice" or len(episode.rewrites) >= 2
        assert any(exchange.reply.content or exchange.reply.calls for exchange in episode.exchanges)
