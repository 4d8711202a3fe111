"""For each route and RPC, the requests within the limits that cost the most, and some just past them."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from afm.client.runs import MAX_COMPARED
from afm.core import memory
from afm.core.messages import MAX_CALLER_TOOLS, MAX_CALLS_PER_MESSAGE, MAX_CONVERSATION_CHARACTERS, MAX_MESSAGES
from afm.core.records import MAX_ANSWER_CHARACTERS, MAX_TEXT_CHARACTERS
from afm.ports import crawl, environment, ledger, metrics, sandbox, search, store
from afm.ports.agent import MAX_SAMPLES
from afm.ports.model import MAX_TOP_LOGPROBS
from afm.ports.requests import MAX_SOUGHT, MAX_SOUGHT_CHARACTERS
from afm.ports.rollouts import RolloutAccess
from afm.runtime.grpc.contracts import CONTRACTS, MAX_MESSAGE_BYTES
from afm.runtime.grpc.message_limits import MESSAGE_LIMIT, PART_LIMIT
from afm.text.json_grammar import MAX_SCHEMA_OBJECTS
from afm_services.gateway.app import MODEL_ROUTES
from afm_services.gateway.console.runs import MAX_RESULTS
from afm_services.gateway.endpoints import MAX_BODY_BYTES, MAX_BODY_VALUES, MAX_OBJECT_KEYS
from afm_services.gateway.formats.chat.smolagents import MAX_CALL_CHARACTERS, MAX_READ_CHARACTERS
from afm_services.gateway.routes.code import MAX_SNIPPETS
from afm_services.gateway.routes.search import MAX_JOINED_QUERIES, MAX_QUERIES

METHODS = {method.descriptor.name: method for contract in CONTRACTS.values() for method in contract.methods}

_LABEL, _NAME, _DIGEST = "é" * 512, "n" * 63, "d" * 64
_INVALID = "INVALID_ARGUMENT"


@dataclass(frozen=True)
class Case:
    target: str
    """An RPC's name, or a route's method and path."""
    what: str
    messages: list[bytes]
    status: str
    is_long: bool = False
    """Its client leaves before it is done, and the work must then stop."""


@dataclass(frozen=True)
class Prepared:
    """What the server holds before the first request."""

    checkpoint: str
    weights: bytes
    policy: str
    job: str
    round: int
    key: str
    pages_url: str
    rollout: RolloutAccess


def worst_requests(held: Prepared) -> Iterator[Case]:
    """Later ones read what earlier ones stored."""
    for cases in (_search, _agent, _model, _scoring, _trajectories, _notes, _registry, _ledger, _bookkeeping, _console):
        yield from cases(held)
    yield from _rollouts(held)


def _rpc(name: str, what: str, *messages: dict[str, Any], status: str = "OK", is_long: bool = False) -> Case:
    encoded = [METHODS[name].request_class(**fields).SerializeToString() for fields in messages or [{}]]
    return Case(name, what, encoded, status, is_long)


def _post(path: str, what: str, body: dict[str, Any], status: int = 200, *, is_long: bool = False) -> Case:
    encoded = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
    return Case(f"POST {path}", what, [encoded], str(status), is_long)


def _texts(size: int) -> dict[str, str]:
    """Those that cost most to split into words and sentences, and to normalise."""
    units = {"short lines": "a\n", "accents": "\u0301\u0316", "ligatures": "\ufdfa\ufdfa"}
    return {kind: unit * (size // 2) for kind, unit in units.items()}


def _search(held: Prepared) -> Iterator[Case]:
    query = " ".join(["a", *map(str, range(1000))])[: search.MAX_QUERY_CHARACTERS]
    many = [{"url": "u"}] * (MESSAGE_LIMIT.fields // 2 - 1)
    yield _rpc("IndexCorpus", "most documents", {"corpus": "many", "documents": many})
    yield Case("IndexCorpus", "empty documents", [b"\x1a\x00" * (MAX_MESSAGE_BYTES // 2)], _INVALID)
    yield _rpc("IndexCorpus", "invalid documents", {"documents": [{}] * MESSAGE_LIMIT.fields}, status=_INVALID)
    for kind, text in _texts(search.MAX_DOCUMENT_CHARACTERS).items():
        fields = {"corpus": "left", "documents": [{"url": "u", "text": text}] * 5}
        yield _rpc("IndexCorpus", kind, fields, is_long=True)
    lines = [{"url": "long", "text": _texts(search.MAX_DOCUMENT_CHARACTERS)["short lines"]}] * 16
    yield _rpc("IndexCorpus", "longest documents", {"corpus": "long", "documents": lines})
    pages = [{"url": f"doc:{n}", "text": "a " * (search.MAX_SNIPPET_CHARACTERS // 2)} for n in range(search.MAX_HITS)]
    yield _rpc("IndexCorpus", "the default corpus", {"documents": pages})
    widest = {"query": query, "limit": search.MAX_HITS}
    yield _rpc("Search", "longest documents", {"corpus": "long", **widest}, is_long=True)
    yield _rpc("Search", "narrowest snippets", {**widest, "snippet_characters": 1}, is_long=True)
    yield _rpc("Search", "the web", {"corpus": "web", **widest})
    yield _rpc("GetDocument", "longest passages", {"corpus": "long", "url": "long"})
    yield _rpc("DescribeWebSearch", "its only form")
    longest = {"urls": ["long"] * crawl.MAX_URLS, "query": query, "max_characters": crawl.MAX_PAGE_CHARACTERS}
    yield _rpc("Crawl", "longest documents", {"corpus": "long", **longest}, is_long=True)
    urls = [f"{held.pages_url}/largest{number}" for number in range(crawl.MAX_URLS)]
    yield _rpc("Crawl", "largest pages", {**longest, "corpus": "web", "urls": urls}, is_long=True)
    yield _post("/crawl_page", "largest pages", {"urls": urls, "task": "a " * (MAX_BODY_BYTES // 3)}, is_long=True)
    joined = "|".join(f"{number} {query}" for number in range(MAX_JOINED_QUERIES))
    yield _post("/search", "most queries", {"q": joined, "num": search.MAX_HITS})
    yield _post("/search", "most separators", {"q": "a|" * (MAX_TEXT_CHARACTERS // 2)})
    yield _post("/retrieve", "most queries", {"queries": [query] * MAX_QUERIES, "topk": 1})
    yield _post("/retrieve", "largest reply", {"queries": ["a"] * MAX_QUERIES, "topk": search.MAX_HITS}, 422)


def _agent(held: Prepared) -> Iterator[Case]:
    chat, fields = "/v1/chat/completions", {"model": "tiny:1", "samples": MAX_SAMPLES}
    for kind, text in {**_texts(MAX_TEXT_CHARACTERS), "tags": "<answer>" * (MAX_TEXT_CHARACTERS // 8)}.items():
        yield _rpc("Ask", kind, {**fields, "question": text})
    question = "a " * (MAX_TEXT_CHARACTERS // 2)
    yield _rpc("AskStream", "longest question", {"ask": {"model": "tiny:1", "question": question}})
    yield _post("/console/api/ask", "longest question", {"ask": {"model": "tiny:1", "question": question}})
    unknown = dict.fromkeys(map(str, range(MAX_OBJECT_KEYS)), 0)
    yield _post("/console/api/ask", "unknown fields", {"ask": unknown}, 422)
    yield _post("/v1/feedback", "unknown fields", unknown, 400)

    def saying(content: object, count: int = 1, **more: object) -> dict[str, Any]:
        return {"model": "tiny:1", "messages": [{"role": "user", "content": content}] * count, **more}

    yield _post(chat, "longest question", saying(question, afm={"samples": MAX_SAMPLES}), 400)
    longest = saying("a " * (MAX_CONVERSATION_CHARACTERS // 2 // MAX_SAMPLES), n=MAX_SAMPLES)
    yield _post(chat, "longest conversation, most choices", longest, 400)
    yield _post(chat, "most log-probs", saying("a", n=MAX_SAMPLES, logprobs=True, top_logprobs=MAX_TOP_LOGPROBS))
    calls = [{"id": str(n), "function": {"name": "f", "arguments": "{}"}} for n in range(MAX_CALLS_PER_MESSAGE)]
    turn = [{"role": "assistant", "tool_calls": calls}, *({"role": "tool"} for _ in calls)]
    history = [{"role": "user", "content": "a"}, *turn * (MAX_MESSAGES // len(turn))]
    yield _post(chat, "most calls", {"model": "tiny:1", "messages": history}, 400)
    tools = [{"name": f"f{n}", "parameters": {"description": "a " * 30_000}} for n in range(MAX_CALLER_TOOLS)]
    wide = {"properties": {str(n): {"pattern": "a{0,99}"} for n in range(MAX_BODY_VALUES // MAX_CALLER_TOOLS // 3)}}
    strict = [{"name": f"f{n}", "parameters": wide, "strict": True} for n in range(MAX_CALLER_TOOLS)]
    yield _post(chat, "most strict schemas", saying("a", tools=strict), 400, is_long=True)
    yield _post(chat, "largest tools", saying("a", tools=tools), 400)
    written = {"role": "assistant", "content": f"Calling tools:\n[{'1,' * (MAX_CALL_CHARACTERS // 2 - 1)}]"}
    steps = [written, {"role": "user", "content": "Observation:\n"}] * (MAX_READ_CHARACTERS // MAX_CALL_CHARACTERS + 1)
    as_text = {"model": "tiny:1", "messages": [history[0], *steps], "tools": [{"name": "f"}]}
    yield _post(chat, "most calls written as Python", as_text, 400)
    yield _post(
        chat, "most messages", saying([{"type": "text", "text": "a " * 20}] * 2, MAX_MESSAGES, stream=True), 400
    )
    yield _post(chat, "invalid parts", saying([{}] * (MAX_BODY_VALUES - 10)), 400)
    yield _post(chat, "too many parts", saying([{}] * (MAX_BODY_BYTES // 3 - 100)), 413)
    yield from _other_formats(question, tools)
    yield _rpc("ListModels", "its only form")
    for path in ("/", "/health", "/v1/models", "/console/"):
        yield Case(f"GET {path}", "its only form", [], "200")
    yield Case("GET /v1/models/{name:path}", "an unknown name", [], "404")


def _rollouts(held: Prepared) -> Iterator[Case]:
    """Each route to a model gets its worst requests again, as a rollout's calls."""
    for case in _agent(held):
        verb, _, path = case.target.partition(" ")
        if path in MODEL_ROUTES or path.startswith("/v1/models"):
            yield replace(case, target=f"{verb} /rollouts/{{rollout}}{path}")
    text, key = "a " * (MAX_TEXT_CHARACTERS // 2), held.rollout.key
    messages = [{"role": 2, "content": text}] * (MAX_CONVERSATION_CHARACTERS // len(text))
    yield _rpc("CallRollout", "longest conversation", {"key": key, "call": {"ask": {"messages": messages}}})
    yield _rpc("OpenRollout", "longest question", {"model": "tiny:1", "run": _NAME, "question": text})
    stray = {"number": 1, "reply": {"event": {"text": text * 16}}}
    yield _rpc("HoldRollout", "largest replies, to no call", {"model": _LABEL}, *[stray] * 4, {"close": True})
    yield _rpc("FinishRollout", "longest answer", {"key": key, "reward": 1, "answer": text})


def _other_formats(question: str, tools: list[dict[str, Any]]) -> Iterator[Case]:
    """They share all but their translation with the chat route."""
    responses, messages, model = "/v1/responses", "/v1/messages", {"model": "tiny:1"}
    most, unknown = MAX_BODY_VALUES // 3 - 10, dict.fromkeys(map(str, range(MAX_OBJECT_KEYS)), 0)
    thoughts = [*[{"type": "reasoning"}] * most, {"role": "user", "content": question}]
    functions = [{"type": "function", **tool} for tool in tools]
    yield _post(responses, "most items", {**model, "input": thoughts, "stream": True}, 400)
    yield _post(responses, "largest tools", {**model, "input": "a", "tools": functions}, 400)
    yield _post(responses, "most log-probs", {**model, "input": "a", "top_logprobs": MAX_TOP_LOGPROBS, "stream": True})
    yield _post(responses, "unknown fields", unknown, 400)
    yield _post(f"{responses}/input_tokens", "most items", {**model, "input": thoughts})
    blocks = {**model, "messages": [{"role": "user", "content": [{"type": "text", "text": "a " * 50}] * most}]}
    yield _post(messages, "most blocks", {**blocks, "stream": True}, 400)
    yield _post(messages, "unknown fields", {"messages": [unknown] * 9}, 400)
    yield _post(f"{messages}/count_tokens", "most blocks", blocks)


def _model(held: Prepared) -> Iterator[Case]:
    stops = [f"{number:0256}" for number in range(16)]
    longest = {"model": held.checkpoint, "token_ids": [1] * 2**20, "max_tokens": 2**31, "stop": stops}
    yield _rpc("DescribeModel", "its only form", {"model": held.checkpoint})
    yield _rpc("Generate", "longest prompt", longest, status=_INVALID)
    yield _rpc("Generate", "most tokens", {**longest, "token_ids": [1], "max_tokens": 200})
    fields = {f"{number:04}": {"pattern": "a{0,99}"} for number in range(MAX_SCHEMA_OBJECTS - 2)}
    schema = json.dumps({"type": "object", "properties": fields}, separators=(",", ":"))
    constrained = {**longest, "seed": 1, "token_ids": [1], "max_tokens": 200, "top_logprobs": MAX_TOP_LOGPROBS}
    yield _rpc("Generate", "largest schema", {**constrained, "json_schema": schema}, status=_INVALID)
    yield _rpc("Generate", "most log-probs of JSON", {**constrained, "json_schema": '{"type": "object"}'})
    yield _rpc("Generate", "too many ids", {**longest, "token_ids": [1] * (PART_LIMIT.numbers - 1)}, status=_INVALID)
    yield _rpc("Generate", "most positions", {**longest, "scored_positions": list(range(1, 2**20))}, status=_INVALID)
    scored = {"token_ids": [1] * 200, "max_tokens": 1, "scored_positions": list(range(1, 200))}
    yield _rpc("Generate", "most scored tokens", {**longest, **scored})
    yield _rpc("GenerateStream", "longest prompt", {"generate": longest}, status=_INVALID)
    yield _rpc("OpenPolicy", "longest owner", {"checkpoint": held.checkpoint, "owner": _LABEL})
    update = {"policy": held.policy, "weight_version": 1}
    pieces = [{"data": held.weights[at : at + 64]} for at in range(0, len(held.weights), 64)]
    yield _rpc("UpdateWeights", "smallest pieces", update, *pieces)
    largest = {**update, "weight_version": 2, "data": bytes(MAX_MESSAGE_BYTES - 1000)}
    yield _rpc("UpdateWeights", "largest piece", largest, status=_INVALID)
    group = {"transport": "TRANSPORT_MEMORY", "rendezvous": _LABEL, "size": 2, "first_rank": 2, "ranks": 1}
    buckets = [{"tensors": [{"name": "w", "dtype": "bool"}] * 16_384}] * 10
    yield _rpc("UpdateWeights", "most tensors", {**update, "group": group, "buckets": buckets}, status=_INVALID)
    yield _rpc("DescribeSampler", "its only form", {"policy": held.policy})
    yield _rpc("ClosePolicy", "its only form", {"policy": held.policy})


def _scoring(held: Prepared) -> Iterator[Case]:
    count = MAX_ANSWER_CHARACTERS // MAX_TEXT_CHARACTERS
    for kind, text in _texts(MAX_TEXT_CHARACTERS).items():
        several = [f"{number:02}{text[2:]}" for number in range(count // 2)]
        yield _rpc("Choose", kind, {"candidates": several}, is_long=True)
        yield _rpc("Score", f"exact, {kind}", {"prediction": text, "answers": [text * (count // 2)]}, is_long=True)
    words = "a " * (MAX_TEXT_CHARACTERS // 2)
    for verifier in ("f1", "math", "choice"):
        fields = {"verifier": verifier, "prediction": words, "answers": ["A"] * 1000}
        yield _rpc("Score", f"{verifier}, longest prediction", fields, is_long=True)
    yield _rpc("Choose", "math", {"verifier": "math", "candidates": list(map(str, range(256)))}, is_long=True)
    numbers = [0] * (MAX_ANSWER_CHARACTERS // 2 - 100)
    tests = json.dumps({"fn_name": "f", "inputs": [[numbers]], "outputs": [0]}, separators=(",", ":"))
    fields = {"verifier": "code", "prediction": "def f(numbers): return 0", "answers": [tests]}
    yield _rpc("Score", "code, largest tests", fields, is_long=True)
    yield _rpc("CheckVerifier", "its only form", {"verifier": "exact"})
    noisy = "print('a\\n' * 2**23)".ljust(sandbox.MAX_CODE_CHARACTERS - 1000)
    largest = {"code": noisy, "stdin": "a" * 48_000_000, "output_bytes": sandbox.MAX_OUTPUT_BYTES}
    yield _rpc("Execute", "largest input and output", largest)
    yield _post("/code_exec", "most snippets", {"code_str_list": [noisy[:32_000]] * MAX_SNIPPETS}, is_long=True)
    yield _post("/code_exec", "most fences", {"code_str_list": ["```\n" * 50_000] * 30})
    yield _rpc("DescribeTools", "its only tool", {"names": ["stock"]})
    arguments = json.dumps({"item": "a" * (MAX_TEXT_CHARACTERS - 20)})
    yield _rpc("CallTool", "longest arguments", {"name": "stock", "arguments_json": arguments})
    task = {"environment": "mcp", "options_json": '{"server": "stock"}', "question": "a", "has_verifier": True}
    yield _rpc("CheckTasks", "most tasks", {"tasks": [task] * environment.MAX_CHECKED_TASKS})
    yield _rpc("GetCodeDigests", "most tasks", {"tasks": [task] * environment.MAX_CHECKED_TASKS})
    start = {"operation": 1, "task": {**task, "question": "a" * MAX_TEXT_CHARACTERS, "metadata_json": arguments}}
    step = {"operation": 2, "action": {"call": {"name": "stock", "arguments_json": arguments}}}
    yield _rpc("RunEpisode", "largest task and call", start, step)
    command = {"arguments": ["a" * 30_000] * 1000, "stdin": b"a" * 30_000_000}
    yield _rpc("RunProgram", "largest command, with no pod to run it", command, status=_INVALID)


def _trajectories(held: Prepared) -> Iterator[Case]:
    half = PART_LIMIT.numbers // 2
    shapes: dict[str, dict[str, Any]] = {
        "numbers": {"segments": [{"author": 3, "token_ids": [1000] * half, "logprobs": [-0.123] * half}]},
        "records": {"tool_calls": [{}] * (PART_LIMIT.fields - 10)},
        "branches": {"earlier_branches": [{"segments": [{"author": 3}]}] * (PART_LIMIT.fields // 3 - 10)},
        "text": {"question": "\x01" * (PART_LIMIT.text_bytes - 1000)},
    }
    for shape, fields in shapes.items():
        one = {"id": shape, "run": shape, "stop_reason": 1, **fields}
        batch = [one | {"id": f"{shape}{number}"} for number in range(7 if shape == "numbers" else 4)]
        yield _rpc("PutTrajectories", f"most {shape}", {"trajectories": batch})
        yield _rpc("ListTrajectories", f"most {shape}", {"run": shape, "page_size": store.MAX_BATCH})
        yield _rpc("CountTrajectories", f"most {shape}")
        yield _post("/console/api/trajectories", f"most {shape}", {"filters": {"run": shape}})
        yield _post("/console/api/trajectory", f"most {shape}", {"id": f"{shape}0"})
        yield _rpc("KeepRequest", f"most {shape}", {"id": shape, "trajectory": one})
    said = {"right_answer": "é" * 100_000, "comment": "é" * 10_000}
    yield _rpc("PutFeedback", "longest", {"id": "records", "feedback": said})
    yield _rpc("SendFeedback", "longest", {"id": "records", "feedback": said})
    yield _post("/v1/feedback", "longest", {"id": "records", **said})
    yield _rpc("ListRequests", "largest page", {"page_size": store.MAX_BATCH})
    sought = [f"{number:0{MAX_SOUGHT_CHARACTERS}}" for number in range(MAX_SOUGHT)]
    yield _rpc("Erase", "most texts", {"texts": sought, "users": [text[-512:] for text in sought]}, is_long=True)
    absent = [f"{number:0128}" for number in range(1000 - len(shapes))]
    yield _rpc("DeleteRequests", "most ids", {"ids": [*shapes, *absent]})


def _notes(held: Prepared) -> Iterator[Case]:
    def texts(first: int, count: int) -> list[str]:
        """A script without spaces has the most words: each letter, and each pair."""
        places = range(memory.MAX_NOTE_CHARACTERS)
        return ["".join(chr(0x4E00 + one * at % 20_011) for at in places) for one in range(first, first + count)]

    batch = memory.MAX_NOTES_PER_EPISODE
    for first in range(1, memory.MAX_NOTES + 2, batch):
        yield _rpc("PutNotes", f"most notes, from {first}", {"user": _LABEL, "texts": texts(first, batch)})
    query = "".join(texts(1, memory.MAX_QUERY_CHARACTERS // memory.MAX_NOTE_CHARACTERS))
    own = texts(2 * memory.MAX_NOTES, memory.MAX_NOTES + batch)
    yield _rpc("RecallNotes", "most notes", {"user": _LABEL, "query": query, "episode_notes": own})
    yield _rpc("ListNotes", "most notes", {"user": _LABEL})
    yield _rpc("DeleteNotes", "most ids", {"user": _LABEL, "ids": [_LABEL] * memory.MAX_NOTES})


def _registry(held: Prepared) -> Iterator[Case]:
    names = [f"{number:0200}" for number in range(store.MAX_FILES)]
    files = [{"name": name, "size": 1, "sha256": hashlib.sha256(b"a").hexdigest()} for name in names]
    labels = {f"{number:063}": _LABEL for number in range(100)}
    fields = {"kind": "training-state", "files": files, "parents": [held.checkpoint], "labels": labels}
    artifact = store.Manifest.model_validate(fields).artifact_id
    yield _rpc("GetUploadProgress", "most files", {"manifest": fields})
    yield _rpc("PrepareUpload", "most files", {"manifest": fields, "file": names[-1], "md5": "A" * 22 + "=="})
    chunks = [{"chunk": {"name": name, "data": b"a"}} for name in names]
    yield _rpc("UploadArtifact", "most files", {"manifest": fields}, *chunks)
    data = bytes(MAX_MESSAGE_BYTES - 1000)
    whole = {"kind": "dataset", "files": [{"name": "a", "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}]}
    yield _rpc("UploadArtifact", "largest chunk", {"manifest": whole}, {"chunk": {"name": "a", "data": data}})
    yield _rpc("DownloadArtifact", "most files", {"id": artifact, "offsets": dict.fromkeys(names, 0)})
    yield _rpc("PrepareDownload", "most files", {"id": artifact, "file": names[-1]})
    yield _rpc("GetArtifact", "most files", {"reference": artifact})
    yield _rpc("ListArtifacts", "most files", {"kind": "training-state", "page_size": store.MAX_BATCH})
    yield _rpc("GetLineage", "most files", {"id": artifact})
    yield _rpc("DeleteArtifact", "most files", {"id": artifact})
    model, reason = {"model": "tiny"}, "é" * 4000
    yield _rpc("RegisterVersion", "longest labels", {"model": _NAME, "checkpoint": held.checkpoint, "run": _LABEL})
    yield _rpc("ListVersions", "all models")
    yield _rpc("ResolveModel", "longest name", {"reference": f"{_NAME}:1"})
    for version in (1, 2):
        yield _rpc(
            "MoveAlias", f"longest reason, to {version}", {**model, "version": version, "override_reason": reason}
        )
    yield _rpc("RollBackAlias", "longest reason", {**model, "from_version": 2, "reason": reason})
    yield _rpc("ListAliasMoves", "its only form", model)


def _ledger(held: Prepared) -> Iterator[Case]:
    job, turn = {"job": held.job}, {"job": held.job, "round": held.round}
    plan = {"work": "a", "plan": bytes(ledger.MAX_BODY_BYTES), "concurrency": 1, "lease_seconds": 3600}
    yield _rpc("StartJob", "largest plan", {"job": _DIGEST, **plan})
    yield _rpc("GetJob", "largest plan", {"job": _DIGEST})
    ids = [f"{number:064}" for number in range(ledger.MAX_CONCURRENCY)]
    items = [{"id": name, "body": bytes(MAX_MESSAGE_BYTES // 1010)} for name in ids[: ledger.MAX_BATCH]]
    yield _rpc("QueueItems", "largest batch", {**job, "items": items})
    yield _rpc("WatchJob", "its only form", turn)
    yield _rpc("ClaimItems", "most held", {**turn, "shift": "a", "holding": ids[100:], "capacity": len(ids)})
    yield _rpc("PutResults", "largest batch", {**job, "results": items})
    yield _rpc("GetResults", "most ids", {**job, "ids": ids[: ledger.MAX_BATCH], "with_bodies": True})
    yield _rpc("StopJob", "longest failure", {**turn, "failure": {"message": "é" * ledger.MAX_FAILURE_CHARACTERS}})
    yield _rpc("DeleteJob", "largest results", job)


def _bookkeeping(held: Prepared) -> Iterator[Case]:
    values = {f"{number:0100}": 0.1 for number in range(200)}
    steps = [{"stage": "rl", "step": 1 + n, "time": {"seconds": 1}, "values": values} for n in range(metrics.MAX_STEPS)]
    yield _rpc("PutMetrics", "most values", {"run": "wide", "steps": steps})
    yield _rpc("ListMetrics", "most values", {"run": "wide"})
    yield _post("/console/api/curves", "most values", {"run": "wide"})
    attempt, stages = {"run": "long", "token": _LABEL}, [f"{number:063}" for number in range(32)]
    yield _rpc("StartAttempt", "longest recipe", {**attempt, "stages": stages, "recipe_json": "é" * 2**22})
    made = {"state": 3, "headline": _LABEL, "artifacts": dict.fromkeys(stages, _DIGEST)}
    yield _rpc("UpdateAttempt", "most artifacts", {**attempt, "stages": [{"name": name, **made} for name in stages]})
    yield _rpc("GetAttempt", "longest recipe", {"run": "long"})
    yield _rpc("ListAttempts", "largest page", {"page_size": 1000})
    call = {"recording": _NAME, "call": _DIGEST}
    yield _rpc("RecordReply", "longest", {**call, "reply": "\U0001f9a6" * 16_000_000})
    yield _rpc("ReplayReply", "longest", call)
    yield _rpc("ChargeRun", "longest name", {"run": _LABEL, "amount": {"calls": 10**12}})
    yield _rpc("GetSpending", "longest name", {"run": _LABEL})
    route, window = {"model": _NAME, "alias": _NAME}, {"model": _NAME, "alias": _NAME, "window": _LABEL}
    yield _rpc("PutRoute", "longest names", {"route": {**window, "main": {"version": 1, "checkpoint": _DIGEST}}})
    yield _rpc("ListRoutes", "its only form")
    traffic = {"version": 1, "requests": 2**52, "latencies": [2**45] * 76}
    yield _rpc("ReportTraffic", "most buckets", {**window, "tally": _NAME, "traffic": traffic})
    yield _rpc("GetTraffic", "most buckets", window)
    yield _rpc("DeleteRoute", "longest names", route)
    yield _rpc("WhoAmI", "its only form")
    yield Case("WhoAmI", "unknown fields", [b"\x08\x00" * MESSAGE_LIMIT.fields], "OK")
    yield _rpc("CreateKey", "longest name", {"name": _NAME, "role": 1})
    yield _rpc("ListKeys", "its only form")
    yield _rpc("LimitKey", "highest limits", {"id": held.key, "limits": {"calls_per_minute": 10**9}})
    yield _rpc("FindKey", "its only form", {"digest": _DIGEST})
    yield _rpc("CheckToken", "longest token", {"token": "eyJ9." + "A" * 16_378 + "."})
    yield _rpc("ChargeKey", "highest amount", {"id": held.key, "dollars": 10**9})
    yield _rpc("RevokeKey", "its only form", {"id": held.key})
    yield _rpc("ListAuditEvents", "largest page", {"page_size": 1000})


def _console(held: Prepared) -> Iterator[Case]:
    """These routes ignore all but names, so their worst body is one that is as full as any may be."""
    body = {"run": _NAME, "reference": "tiny:1", "distillation": _DIGEST, "results": [_DIGEST] * MAX_RESULTS}
    body |= {"dropped_at": _NAME, "reason": _NAME}
    more = {"addresses": [_NAME] * MAX_COMPARED, "more": ['\\"' * 19] * (MAX_BODY_VALUES - 2 * MAX_RESULTS)}
    for name in ("session", "results", "runs", "funnels", "labels", "models", "model", "served"):
        yield _post(f"/console/api/{name}", "fullest body", body | more)
    for name in ("run", "funnel", "comparison", "dropped", "teacher-run"):
        yield _post(f"/console/api/{name}", "fullest body", body | more, 404)
