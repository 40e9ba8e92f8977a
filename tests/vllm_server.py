"""Stands in for `vllm serve`, with the flags, routes and key check of vLLM 0.24's source."""

import argparse
import json
import os

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("command", choices=["serve"])
parser.add_argument("model")
for name in ("host", "served-model-name", "tokenizer", "logprobs-mode"):
    parser.add_argument(f"--{name}", required=True)
for name in ("port", "max-model-len", "tensor-parallel-size"):
    parser.add_argument(f"--{name}", type=int, required=True)
for name in ("enable-prefix-caching", "enable-prompt-tokens-details"):
    parser.add_argument(f"--{name}", action="store_true")
given = parser.parse_args()
print(json.dumps({"pid": os.getpid(), "secret": os.environ.get("OPENAI_API_KEY")}), flush=True)


def serve():
    from aiohttp import web
    from support import make_config

    from autocompact.policies.load import load_sampler
    from autocompact.policies.tokens import Request

    context = {"window": given.max_model_len}
    sampler = load_sampler(
        make_config("", policy={"model": given.model}, context=context, threads=1)
    )

    async def health(request):
        return web.Response()

    async def complete(request):
        if request.headers["Authorization"] != f"Bearer {os.environ['VLLM_API_KEY']}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        body = await request.json()
        if body["model"] != given.served_model_name:
            return web.json_response({"error": {"message": "No such model."}}, status=404)
        keys = "prompt", "max_tokens", "seed", "stop_token_ids", "temperature", "top_p"
        piece = await sampler.sample(Request("", *map(body.get, keys)))
        choice = {"token_ids": piece.ids, "logprobs": {"token_logprobs": piece.logprobs}}
        return web.json_response({"choices": [choice]})

    app = web.Application()
    app.add_routes([web.get("/health", health), web.post("/v1/completions", complete)])
    web.run_app(app, host=given.host, port=given.port, print=None)


serve()
