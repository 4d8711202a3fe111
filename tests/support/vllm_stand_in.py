"""vLLM's documented routes over plain transformers. Run as a program, it takes vLLM's command line."""

import argparse
import asyncio
import base64
import copy
import gc
import json
import os
from collections import Counter

import torch
import transformers
from aiohttp import web
from llguidance import LLMatcher, LLTokenizer
from safetensors.torch import load_file
from tokenizers import Tokenizer

from tests.support.nccl_stand_in import DATA_TYPES, Communicator


def error(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


class WeightTransfer:
    """The `nccl` back end, one tensor at a time. Each method is a route, and takes the fields of its body."""

    def __init__(self, model):
        self.parameters, self.communicator, self.received = dict(model.named_parameters()), None, None

    def init_weight_transfer_engine(self, init_info):
        def join(*, nccl_unique_id_b64, rank_offset, world_size, packed):
            assert not packed
            self.communicator = Communicator()
            self.communicator.join(base64.b64decode(nccl_unique_id_b64, validate=True), rank_offset, world_size)
            self.communicator.all_reduce(None, 1, DATA_TYPES["float32"][0], 0)

        join(**init_info)

    def shutdown_weight_transfer_engine(self):
        assert self.received is None
        if self.communicator:
            self.communicator.abort()

    def start_weight_update(self):
        assert self.received is None
        self.received = {}

    def update_weights(self, update_info):
        assert update_info.keys() == {"names", "dtype_names", "shapes"}
        for name, dtype, shape in zip(*(update_info[key] for key in ("names", "dtype_names", "shapes")), strict=True):
            weight = self.received[name] = torch.empty(shape, dtype=getattr(torch, dtype))
            self.communicator.broadcast(weight.data_ptr(), weight.numel(), DATA_TYPES[dtype][0], 0)

    def finish_weight_update(self, weight_version=None):
        for name, weight in self.received.items():
            self.parameters[name].detach().copy_(weight)
        self.received = None


class Vllm:
    def __init__(self, folder, name, key="", processed=True, development=False, max_stops=4, lora=False):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
        self.tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        self.name, self.key, self.processed, self.development = name, key, processed, development
        self.max_stops, self.lora, self.adapted = max_stops, lora, {}
        self.transfer = None

    def load_adapter(self, name, path):
        from peft import PeftModel

        self.adapted[name] = PeftModel.from_pretrained(copy.deepcopy(self.model), path)

    async def __call__(self, request):
        if request.path.startswith("/v1") and self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return error(401, "Unauthorized")
        if request.path == "/v1/models":
            adapters = [{"id": name, "parent": self.name} for name in self.adapted]
            return web.json_response({"object": "list", "data": [{"id": self.name, "parent": None}, *adapters]})
        if request.path == "/v1/load_lora_adapter" and self.lora:
            asked = await request.json()
            if asked["lora_name"] in (self.name, *self.adapted):
                return error(400, "The name is taken.")
            self.load_adapter(asked["lora_name"], asked["lora_path"])
            return web.Response(text="Success")
        if request.path == "/v1/unload_lora_adapter" and self.lora:
            del self.adapted[(await request.json())["lora_name"]]
            return web.Response(text="Success")
        if request.path == "/reset_prefix_cache" and self.development:
            return web.json_response({"success": True})
        if request.path == "/v1/completions":
            return await self.complete(request, await request.json())
        if request.path == "/collective_rpc" and self.development:
            folder = (await request.json())["kwargs"]["weights_path"]
            self.model.load_state_dict(load_file(f"{folder}/model.safetensors"), strict=False)
            return web.json_response({"results": [None]})
        if request.path == "/metrics":
            return web.Response(text='vllm:cache_config_info{block_size="16",kv_cache_size_tokens="4096"} 1.0\n')
        if request.path == "/get_world_size" and self.development:
            return web.json_response({"world_size": 1})
        if self.development and self.transfer and callable(route := getattr(self.transfer, request.path[1:], None)):
            await asyncio.to_thread(route, **await request.json() if request.can_read_body else {})
            return web.json_response({"message": "Done"})
        return error(404, "Not Found")

    async def complete(self, request, asked):
        if asked["model"] not in (self.name, *self.adapted):
            return error(404, f"The model `{asked['model']}` does not exist.")
        stops, seed = asked.get("stop") or (), asked.get("seed") or 0
        if len(stops) > self.max_stops or seed >= 2**63 or asked["temperature"] > 2:
            return error(400, "A field is out of range.")
        if not asked.get("stream"):
            steps = [step async for step in self.steps(asked)]
            return web.json_response(self.reply(asked, steps))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        async for step in self.steps(asked):
            await response.write(f"data: {json.dumps(self.reply(asked, [step]))}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
        return response

    def reply(self, asked, steps):
        ids, logprobs, tops, reasons = zip(*steps, strict=True)
        choice = {"index": 0, "text": self.tokenizer.decode(list(ids)), "finish_reason": reasons[-1]}
        choice["token_ids"] = ids if asked.get("return_token_ids") else None
        choice["logprobs"] = (
            None if asked.get("logprobs") is None else {"token_logprobs": logprobs, "top_logprobs": tops}
        )
        if asked.get("prompt_logprobs") is not None and not asked.get("stream"):
            choice["prompt_logprobs"] = self.prompt_logprobs(asked)
        return {"object": "text_completion", "choices": [choice]}

    def prompt_logprobs(self, asked):
        """Before temperature, in either mode."""
        with torch.no_grad():
            logits = self.adapted.get(asked["model"], self.model)(torch.tensor([asked["prompt"]])).logits[0, :-1]
        pairs = zip(asked["prompt"][1:], logits.log_softmax(1), strict=True)
        return [None, *({token: {"logprob": float(row[token])}} for token, row in pairs)]

    def matcher(self, asked):
        if schema := asked.get("structured_outputs", {}).get("json"):
            tokenizer = LLTokenizer(self.tokenizer.to_str(), self.model.config.vocab_size, asked["stop_token_ids"])
            return LLMatcher(
                tokenizer, LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_flexible": True})
            )
        return None

    async def steps(self, asked):
        chance = torch.Generator()
        chance.seed() if asked.get("seed") is None else chance.manual_seed(asked["seed"])
        sampled, reason, temperature = [], None, asked.get("temperature", 1)
        model = self.adapted.get(asked["model"], self.model)
        matcher = self.matcher(asked)
        while not reason:
            with torch.no_grad():
                raw = model(torch.tensor([asked["prompt"] + sampled])).logits[0, -1]
            logits = raw.clone()
            for token, count in Counter(sampled).items():
                logits[token] -= asked.get("presence_penalty", 0) + count * asked.get("frequency_penalty", 0)
            if matcher:
                logits[torch.tensor(list(matcher.compute_logit_bias())) == 0] = -torch.inf
            logits /= temperature or 1
            token = int(torch.multinomial(logits.softmax(0), 1, generator=chance) if temperature else logits.argmax())
            sampled.append(token)
            if matcher:
                matcher.consume_token(token)
            text = self.tokenizer.decode(sampled, skip_special_tokens=asked.get("skip_special_tokens", True))
            if token in asked.get("stop_token_ids", ()) or any(stop in text for stop in asked.get("stop") or ()):
                reason = "stop"
            elif len(sampled) == (asked.get("max_tokens") or 16):
                reason = "length"
            logprobs = (logits if self.processed else raw).log_softmax(0).clamp(min=-9999)
            name = "token_id:{}".format if asked.get("return_tokens_as_token_ids") else self.tokenizer.id_to_token
            listed = [token, *logprobs.topk(asked.get("logprobs") or 0).indices.tolist()]
            yield token, float(logprobs[token]), {name(one): float(logprobs[one]) for one in listed}, reason
            await asyncio.sleep(0)


def main():
    parser = argparse.ArgumentParser()
    for name in ("serve", "folder", "--served-model-name", "--host", "--port", "--max-model-len", "--logprobs-mode"):
        parser.add_argument(name)
    for name in (
        "--generation-config",
        "--structured-outputs-config",
        "--gpu-memory-utilization",
        "--hf-overrides",
        "--weight-transfer-config",
        "--max-lora-rank",
        "--lora-modules",
    ):
        parser.add_argument(name)
    parser.add_argument("--enable-lora", action="store_true")
    options = parser.parse_args()
    app = web.Application()
    server = Vllm(
        options.folder,
        options.served_model_name,
        os.environ.get("VLLM_API_KEY", ""),
        processed=options.logprobs_mode == "processed_logprobs",
        development=os.environ.get("VLLM_SERVER_DEV_MODE") == "1",
        max_stops=int(os.environ.get("VLLM_MAX_STOP_STRINGS", 4)),
        lora=options.enable_lora and os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") == "1",
    )
    if json.loads(options.weight_transfer_config or "{}") == {"backend": "nccl"}:
        server.transfer = WeightTransfer(server.model)
    if options.lora_modules:
        server.load_adapter(**json.loads(options.lora_modules))
    app.router.add_route("*", "/{path:.*}", server.__call__)
    gc.freeze()  # It then exits a second sooner.
    web.run_app(app, host=options.host, port=int(options.port), shutdown_timeout=0.1, handler_cancellation=True)


if __name__ == "__main__":
    main()
