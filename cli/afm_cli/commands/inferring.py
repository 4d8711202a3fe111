"""Runs `afm infer` in this process."""

import json
from collections.abc import Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path

from afm.agent.dialects.a2fm import WIRE_LABELS
from afm.agent.loop import EpisodeOptions, check_mode
from afm.client.chat.client import as_defaults
from afm.client.policy_resolver import PolicyResolver
from afm.core.errors import InvalidInput
from afm.core.exit_codes import ExitCode
from afm.core.records import digest_of
from afm.core.trajectory import Mode, Sampling
from afm.readers.questions import ReadOptions, read_entries
from afm.runtime.files.scratch import publish_text
from afm.runtime.http.session import open_session
from afm.runtime.settings import Settings
from afm_cli.commands.script_variables import ScriptVariables
from afm_cli.host.platform import exclusively, open_platform
from afm_cli.output.progress import terminal_progress
from afm_cli.output.terminal import complain, show
from afm_trainers.core.scoring import EpisodeScorer, has_judge
from afm_trainers.evaluation.infer.job import Inference, check_entry
from afm_trainers.evaluation.infer.output import RoundFile, round_file
from afm_trainers.evaluation.infer.tool_servers import ToolServers
from afm_trainers.evaluation.model import EvaluatedModel, ModelOverrides

_RUN = "infer"
_NEVER_MIXED = ("model", "dialect", "adaptive")
_FREE_TO_CHANGE = ("parallel_per_dataset", "attempts", "verifier")


@dataclass(frozen=True)
class InferenceConfig:
    input_file: Path
    reading: ReadOptions
    output_file: Path
    rounds: range
    model: str
    conditions: ModelOverrides
    usual_sampling: Sampling
    """What the conditions hold as the script's defaults, which a provider may decline."""
    forced_mode: Mode | None
    steps: Mapping[Mode, int]
    attempts: int
    concurrency: int


async def run_inference(errand: InferenceConfig, settings: Settings, variables: ScriptVariables) -> ExitCode:
    entries = list(map(check_entry, read_entries(errand.input_file, errand.reading, need_answers=False)))
    if not entries:
        raise InvalidInput(f"{errand.input_file} has no questions")
    if attached := sum(entry.has_attachment for entry in entries):
        complain(f"{attached:,} questions come with a file or an image, and are asked without it.")
    project, helped = errand.conditions.project, variables.with_helpers(settings)
    async with (
        open_platform(helped, project, join_running=helped == settings) as platform,
        aclosing(PolicyResolver(platform.services, settings.chat_models)) as policies,
        open_session() as session,
    ):
        services = platform.services
        contender = await EvaluatedModel.find(errand.model, errand.conditions, policies, services)
        check_mode(contender.habits, errand.forced_mode)
        is_choice = all(entry.verifier == "choice" for entry in entries)
        verifier = "choice" if is_choice else "judge" if await has_judge(services.reward) else "exact"
        marker = EpisodeScorer(services.reward, project, _RUN, verifier)
        if marker.verifier == "exact":
            complain("No judge is set (OPENAI_API_URL or AFM_JUDGE_URL), so llm_judge is 0 or 1 by exact match.")
        servers = {"session": session, "urls": variables.tool_urls, "summariser": variables.summariser(settings)}
        tools = ToolServers(services, contender.habits.tools, project, _RUN, **servers)  # type: ignore[arg-type]
        sampling = as_defaults(contender.habits.sampling, errand.usual_sampling)
        options = EpisodeOptions(
            errand.forced_mode, sampling, habits=contender.habits, shorten=True, steps=errand.steps
        )
        outages: list[str] = []
        for number in errand.rounds:
            path = round_file(errand.output_file, number, "jsonl")
            lock = settings.home / "locks" / digest_of(str(path.resolve()))
            with exclusively(lock, f"Another run is writing {path}"), terminal_progress() as progress:
                output = RoundFile(path, [entry.fields["question"] for entry in entries])
                stats_file = round_file(errand.output_file, number, "param_stats.json")
                stats = {**_settings_of(errand, contender, marker.verifier), "round": number}
                if output.counts()["success"]:
                    _check_against_earlier(stats, stats_file)
                publish_text(json.dumps(stats, indent=2), stats_file)  # A run that is killed has left its settings too.
                progress.start(f"round {number}")
                job = Inference(
                    contender, tools, options, marker, errand.attempts, errand.concurrency, progress, outages
                )
                await job.run_round(entries, output)
            stats |= output.counts()
            publish_text(json.dumps(stats, indent=2), stats_file)
            counts = "{success:,} of {total:,} answered; {correct:,} correct, {wrong:,} wrong, {unscored:,} unscored"
            show(f"{path}: {counts.format(**stats)}.")
    if outages:
        complain(
            f"Error: {len(outages):,} questions are unscored. Run this again to retry them. The first: {outages[0]}"
        )
    return ExitCode.FAILED if outages else ExitCode.DONE


def _check_against_earlier(settings: Mapping[str, object], stats_file: Path) -> None:
    earlier = {}
    with suppress(OSError, ValueError, TypeError):
        earlier = dict(json.loads(stats_file.read_bytes()))
    for name, value in settings.items() if "version" in earlier else ():
        if name not in _FREE_TO_CHANGE and earlier.get(name, value) != value:
            difference = f"{stats_file}: the rows that are done had {name} {earlier[name]}, not {value}"
            if name in _NEVER_MIXED:
                raise InvalidInput(f"{difference}. Name another --output_file")
            complain(f"{difference}. They are kept.")


def _settings_of(errand: InferenceConfig, contender: EvaluatedModel, verifier: str) -> dict[str, object]:
    """With no URL and no key: the file gets passed around."""
    habits, mode = contender.habits, errand.forced_mode
    return {
        "version": 1,
        "model": contender.name,
        "dialect": habits.dialect,
        "adaptive": "auto" if mode is None else "instant" if mode is Mode.INSTANT else WIRE_LABELS[mode],
        **habits.sampling.model_dump(),
        "total_tokens": habits.limits.context_length,
        "web_topk": habits.tools.search_results,
        "max_steps_agent": errand.steps.get(Mode.AGENTIC, habits.limits.steps),
        "max_steps_reasoning": errand.steps[Mode.REASONING],
        "max_steps_instant": errand.steps[Mode.INSTANT],
        "parallel_per_dataset": errand.concurrency,
        "attempts": errand.attempts,
        "verifier": verifier,
    }
