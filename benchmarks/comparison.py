"""Times our trainer against TRL's. Each runs in a process of its own, and they alternate step by step.

Nothing here needs gRPC or Ray, so it runs on a bare GPU machine.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers

from afm.core.habits import Framing
from afm_trainers.training.devices import dtype_for, matrix_rate
from afm_trainers.training.pretrained import write_pretrained_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Setup:
    checkpoint: Path
    framing: Framing
    device: str
    precision: torch.dtype
    steps: int
    """The first is a warm-up, and is not counted."""
    peer_settings: Mapping[str, Any]
    sides: tuple[str, ...]

    def operations(self, tokens: int, predictions: int) -> int:
        """Of the linear layers, for tokens through the layers and the head. A trained one counts thrice."""
        layers, head = self._matrix_sizes
        return 2 * (tokens * layers + predictions * head)

    @cached_property
    def _matrix_sizes(self) -> tuple[int, int]:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.from_pretrained(self.checkpoint)
            )
        layers = sum(weight.numel() for weight in model.model.layers.parameters() if weight.ndim > 1)
        return layers, model.lm_head.weight.numel()


def parse_arguments(description: str | None, add_more: Callable[[Any], Any]) -> Any:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", help="another Llama-like model, on the hub or in a folder")
    parser.add_argument("--rounds", type=int, default=3, help="timed steps of each side")
    parser.add_argument("--peer", type=json.loads, default={}, help="JSON: changes to TRL's settings")
    parser.add_argument("--only", choices=["ours", "peer"], help="runs one side, to try settings")
    add_more(parser)
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU")
    if given.rounds < 1:
        parser.error("--rounds: at least 1")
    return given


def write_setup(given: Any, folder: Path, model: str = MODEL) -> Setup:
    precision = dtype_for("auto", given.device)
    framing = write_pretrained_model(folder, given.model or model, precision)
    sides = (given.only,) if given.only else ("ours", "peer")
    return Setup(folder, framing, given.device, precision, given.rounds + 1, given.peer, sides)


class AlternatingClock:
    """A side's clock. It runs only between `begin` and `end`, while the other side waits."""

    def __init__(self, pipe: Connection, device: str) -> None:
        self._pipe, self._on_gpu, self._began = pipe, device == "cuda", 0.0

    def begin(self) -> None:
        self._pipe.send("ready")
        self._pipe.recv()
        self._began = time.perf_counter()

    def end(self, **metrics: float) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self._began
        peak = torch.cuda.max_memory_allocated() / 2**20 if self._on_gpu else _peak_resident_mib()
        self._pipe.send({"seconds": seconds, "peak_mib": peak, **metrics})


def _peak_resident_mib() -> float:
    status = Path("/proc/self/status")  # getrusage on Linux would also count the process that started this one.
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


Side = Callable[[Setup, AlternatingClock], None]


def run_alternating(setup: Setup, **sides: Side) -> dict[str, dict[str, float]]:
    """Each side's medians, its peak memory, and its share of the fastest matrix product measured between rounds."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, {}
    steps: dict[str, list[dict[str, float]]] = {name: [] for name in setup.sides}
    peak = 0.0
    try:
        for name in setup.sides:
            pipes[name], theirs = context.Pipe()
            processes[name] = context.Process(target=sides[name], args=(setup, AlternatingClock(theirs, setup.device)))
            processes[name].start()
            theirs.close()
            pipes[name].recv()
        for step in range(setup.steps):
            peak = max(peak, matrix_rate(setup.device, setup.precision, 8192 if setup.device == "cuda" else 2048))
            for name, pipe in pipes.items():
                pipe.send("go")
                steps[name].append(metrics := pipe.recv())
                shown = ", ".join(f"{key} {value:.4g}" for key, value in metrics.items())
                print(f"{f'Step {step}' if step else 'Warm-up'}, {name}: {shown}", flush=True)
                if step < setup.steps - 1:
                    pipe.recv()
                else:
                    processes[name].join()
    except EOFError:
        raise SystemExit("A side ended early: its error is above") from None
    finally:
        for process in processes.values():
            process.terminate()
    return {name: _summary(taken[1:], peak) for name, taken in steps.items()}


def _summary(steps: list[dict[str, float]], peak: float) -> dict[str, float]:
    medians = {key: statistics.median(step[key] for step in steps) for key in steps[0] if key != "operations"}
    share = statistics.median(step["operations"] / step["seconds"] for step in steps) / peak
    metrics = {"peak_mib": steps[-1]["peak_mib"], "share_of_matrix_peak": share, "matrix_peak_gflops": peak / 1e9}
    return {key: float(f"{value:.4g}") for key, value in (medians | metrics).items()}


def peer_predictions(setup: Setup, computed: int, with_loss: int) -> int:
    """Only on a GPU does TRL leave out the logits of masked positions."""
    return with_loss if setup.device == "cuda" else computed


def train_peer(
    setup: Setup, clock: AlternatingClock, make: Callable[..., Any], metrics: Callable[[int, int], Any], **own: Any
) -> None:
    """As ours do, TRL's trainers get float32 weights, all trained, under autocast where the precision is lower.

    `make` builds one from a model and settings. `metrics` is told how many tokens a step took through the layers,
    without a gradient and with one.
    """
    transformers.logging.set_verbosity_error()
    settings = {
        "use_cpu": setup.device == "cpu",
        "bf16": setup.precision is torch.bfloat16,
        "gradient_checkpointing": False,
        "activation_checkpointing": False,
        "pad_to_multiple_of": None if setup.device == "cpu" else "auto",
        "optim": "adamw_torch_fused",
        "learning_rate": LEARNING_RATE,
        "max_steps": setup.steps,
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "attn_implementation": "sdpa",
        "cudnn_attention": True,
        **own,
        **setup.peer_settings,
    }
    torch.backends.cuda.enable_cudnn_sdp(settings.pop("cudnn_attention"))  # Importing our trainer switched it off.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        setup.checkpoint, dtype=torch.float32, attn_implementation=settings.pop("attn_implementation")
    )
    tokens = [0, 0]

    def count(_: Any, inputs: Any) -> None:
        tokens[torch.is_grad_enabled()] += inputs[0].numel()

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            tokens[:] = 0, 0
            clock.begin()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.end(**metrics(*tokens))

    model.get_input_embeddings().register_forward_pre_hook(torch.compiler.disable(count))
    with tempfile.TemporaryDirectory() as folder:
        trainer = make(model, {**settings, "output_dir": folder})
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(Clock())
        trainer.train()
