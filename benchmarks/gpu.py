"""All that this project can check on one GPU: the doctor, the tests of CUDA, a short quickstart, and the benchmarks.

It needs no network, Ray or vLLM. gpu.sh starts it on a machine that has little more than torch.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from afm_trainers.doctor.ranks import Check, Rank, run_check
from afm_trainers.doctor.results import CheckResult, summary

ROOT = Path(__file__).parent.parent
PART_SECONDS = 300
SHORT_QUICKSTART = (
    "tasks.options={trainTasks: 1500, validationTasks: 40, testTasks: 200}",
    "sft.epochs=8",
    "sft.batchSize=32",
    "sft.learningRate=2e-3",
    "rl.steps=4",
    "rl.validateEvery=2",
    "promote={baseline: base}",
)
# Layers, width, the MLP's width and heads. On a GPU they are those of SmolLM2-1.7B.
SHAPES = {"cuda": (24, 2048, 8192, 32), "cpu": (1, 32, 64, 2)}


def commands(device: str, scratch: Path) -> dict[str, list[str]]:
    """Each part's module and arguments."""
    home, timed = ["--home", str(scratch / "home")], ["--device", device, "--model", str(scratch / "model")]
    changes = [f"--set={change}" for change in SHORT_QUICKSTART]
    return {
        "doctor": ["afm_cli", "doctor", "--gpu", *home],
        "tests": ["pytest", str(ROOT / "tests/gpu/on_cuda.py"), "--noconftest", "-n=auto", "--maxprocesses=12"],
        "quickstart": ["afm_cli", "run", str(ROOT / "recipes/quickstart.yaml"), *changes, *home],
        "bench-sft": ["benchmarks.sft", *timed],
        "bench-rl-long-prompt": ["benchmarks.rl", "--shape", "long_prompt", *timed],
        "bench-rl-long-answers": ["benchmarks.rl", "--shape", "long_answers", *timed],
        "bench-engine": ["benchmarks.engine", "--without-vllm", *timed],
    }


def write_model(rank: Rank, folder: Path) -> CheckResult:
    import transformers

    from afm_trainers.doctor.random_model import write_random_model

    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    shapes = dict(zip(names, SHAPES[rank.device.partition(":")[0]], strict=True))
    config = transformers.AutoConfig.for_model(
        "llama", **shapes, vocab_size=49_152, max_position_embeddings=8192, bos_token_id=None, eos_token_id=0
    )
    parameters = write_random_model(folder, config, rank.device)
    # Else RL's benchmark fills the vocabulary with added tokens, and so many of those are slow to load.
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokens = tokenizer["model"]["vocab"]
    tokens |= {f"#{index}": index for index in range(len(tokens), config.vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    return CheckResult(rank.part, True, f"{parameters:,} random parameters")


def run_part(name: str, arguments: Sequence[str], device: str, log: Path) -> CheckResult:
    """Its result is the last line that it prints."""
    began, variables = time.monotonic(), os.environ | {"AFM_DEVICE": device}
    with log.open("w", encoding="utf-8") as file:
        command = [sys.executable, "-u", "-m", *arguments]
        with subprocess.Popen(command, stdout=file, stderr=file, env=variables, start_new_session=True) as process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(PART_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    seconds, ok = time.monotonic() - began, process.returncode == 0
    last_line = log.read_text(encoding="utf-8").strip().rpartition("\n")[2]
    detail = last_line if seconds < PART_SECONDS else f"it did not finish in {PART_SECONDS} seconds"
    return CheckResult(name, ok, detail, "" if ok else f"Read {log}.", {"seconds": round(seconds)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where results.json and each part's log are written")
    parser.add_argument("--device", choices=SHAPES, default="cuda")
    parser.add_argument("--only", choices=commands("", Path()), action="append", help="runs only these parts")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    results: list[CheckResult] = []

    def record(result: CheckResult) -> None:
        """At once, so that a machine that is taken away leaves what it had."""
        print(result, flush=True)
        results.append(result)
        (given.folder / "results.json").write_text(json.dumps(list(map(asdict, results)), indent=2), encoding="utf-8")

    with tempfile.TemporaryDirectory() as folder:
        parts, model = commands(given.device, Path(folder)), Path(folder, "model")
        for name in given.only or parts:
            if name.startswith("bench") and not model.exists():
                record(
                    run_check(Check("model", "benchmarks.gpu:write_model", (model,), ""), given.device, model.parent)
                )
            record(run_part(name, parts[name], given.device, given.folder / f"{name}.log"))
    print(summary(results))
    sys.exit(any(result.ok is False for result in results))


if __name__ == "__main__":
    main()
