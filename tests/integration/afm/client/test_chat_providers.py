"""Chat models, teachers, the judge and the summariser, at providers that refuse fields, questions or everything."""

import asyncio
import json
from contextlib import aclosing

import pytest

from afm.agent.dialects.blocks import block
from afm.agent.loop import EpisodeOptions, run_episode
from afm.client.chat.policy import ChatPolicy
from afm.client.policy_resolver import PolicyResolver
from afm.core.cost import Prices
from afm.core.errors import AfmError, InvalidInput, Outage, Refused
from afm.core.records import validated
from afm.core.tasks import Task
from afm.core.trajectory import Mode, StopReason
from afm.ports.crawl import CrawlRequest, Page
from afm.ports.reward import ScoreRequest
from afm.recipe.loading import load_recipe
from afm.runtime.settings import Settings
from afm.runtime.settings.models import ChatModelSettings
from afm_cli.host.platform import open_platform
from afm_services.crawl.summaries import PageSummariser
from afm_services.upstream.caller import open_upstream_clients
from afm_trainers.core.run import Run
from afm_trainers.evaluation.evaluator import EvaluationPlan, Evaluator
from afm_trainers.evaluation.model import EvaluatedModel, ModelOverrides
from afm_trainers.evaluation.report import EvaluationReport
from afm_trainers.evaluation.report_tables import tables_of
from afm_trainers.jobs.refusals import RefusalStreak
from afm_trainers.pipeline import runner
from afm_trainers.pipeline.preflight import check_recipe
from tests.support.chat import bodies_at, chat_entry, chat_server, instant, question_of
from tests.support.command import afm
from tests.support.models import OPEN
from tests.support.providers import as_provider, claude, error, finishing, gemini, gpt5, grok, mistral, out_of_credit
from tests.support.runs import RecordedProgress
from tests.support.stand_ins import KEY, chat_settings, reply
from tests.support.team import USUAL, prompt_in, sums, write_recipe

CORRECT = '{"judgement": "correct"}'
TEACHER_JOB = {"team": {"model": "chat/m", "review": False}, "routing": {"modes": ["instant"], "tries": 1}}


@pytest.fixture
def run_one(stand_ins):
    """One episode that needs no tool, and the bodies that the server got."""

    async def run_at(write, **entry):
        server = await stand_ins(chat_server(write))
        settings = ChatModelSettings(**chat_entry(server, key=KEY, patience_seconds=0, **entry))
        async with aclosing(ChatPolicy("chat/m", settings)) as policy:
            return await run_episode("Q?", policy, None, EpisodeOptions(seed=1)), bodies_at(server)

    return run_at


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr("afm.client.chat.policy.backoff", lambda failures: 0)


async def evaluate(platform, settings, tasks, verifier, **changes):
    terms = {"samples": 1, "forced_modes": True, "resume": False, "seed": 0, "concurrency": 2, "max_dollars": None}
    plan = EvaluationPlan(name="e", verifier=verifier, prices=Prices(), **terms | changes)
    async with aclosing(PolicyResolver(platform.services, settings.chat_models)) as policies:
        model = await EvaluatedModel.find("chat/m", ModelOverrides(), policies, platform.services)
        evaluator = Evaluator(platform.services, settings, ModelOverrides(), plan, RecordedProgress())
        return EvaluationReport.of("e", verifier, tasks, await evaluator.evaluate([model], tasks))


async def distil(platform, settings, folder, tasks, splits=None, **distill):
    recipe = load_recipe(write_recipe(folder, tasks, splits=splits or {}, distill=TEACHER_JOB | distill))
    run = Run(recipe, platform.services, platform.artifacts, RecordedProgress(), settings, platform.address)
    await runner.execute(run, await runner.plan(run, check_recipe(recipe.spec)))
    return run.results["distill"].details["funnel"]


def in_any_part(body):
    """As the model it takes two messages for one answer, so that its own is the last when it is asked again."""
    first = body["messages"][0]
    if first["role"] == "system":
        return CORRECT
    if first["content"].startswith("Answer the question") and "# Question" in first["content"]:
        return USUAL["instant"](prompt_in(body))
    return block("answer", "yes") if len(body["messages"]) > 1 else OPEN[Mode.INSTANT]


@pytest.mark.parametrize("provider", [claude, gemini, grok, gpt5, mistral])
async def test_a_plain_entry_works_as_the_model_the_judge_and_the_teacher(provider, stand_ins, tmp_path):
    server = await stand_ins(chat_server(as_provider(provider, in_any_part)))
    entries = {"m": chat_entry(server, key=KEY)}
    settings = Settings(home=tmp_path / "home", chat_models=entries, **chat_settings("judge", server))
    async with open_platform(settings, "default") as platform:
        tasks = [Task(id=name, question=f"{name}?", answers=["aye"]) for name in "abc"]
        findings = await evaluate(platform, settings, tasks, "judge")
        assert (await distil(platform, settings, tmp_path, sums(2, 3)))["kept"] == 2

    (model,) = findings.models
    assert (model.adaptive.accuracy, model.adaptive.unscored, findings.spoilt_by_outages) == (1, 0, False)
    can_force = provider not in (claude, mistral)
    assert [summary.accuracy for summary in model.forced.values()] == [1] * 3 * can_force
    assert set(model.not_measured) == (set() if can_force else set(Mode))
    rows = [row[:2] for table in tables_of(findings) for row in table.rows]
    assert (["forced instant", "not measured"] not in rows, ["timed out", "0.0%"] in rows) == (can_force, True)


async def test_a_field_is_sent_only_when_set_and_an_entry_omits_and_adds_fields(run_one):
    _, (body,) = await run_one(lambda _: instant("a"))
    assert body.keys() == {"model", "messages", "max_tokens", "stop", "seed"}
    agent = {"sampling": {"temperature": 1, "topP": 0.5}}
    _, (body,) = await run_one(lambda _: instant("a"), agent=agent, omit=["top_p", "max_tokens"], extra={"top_k": 5})
    assert body.keys() == {"model", "messages", "max_completion_tokens", "stop", "seed", "temperature", "top_k"}
    for wrong in ({"omit": ["temprature"]}, {"extra": {"messages": []}}):
        with pytest.raises(InvalidInput, match=min(wrong)):
            validated(ChatModelSettings, {"url": "http://127.0.0.1/v1", "model": "m", **wrong})


async def test_a_default_of_ours_gives_way_and_a_value_that_was_set_does_not(run_one):
    picky = as_provider(gpt5, lambda _: block("answer", "a"))
    played, bodies = await run_one(picky, agent={"dialect": "mhqa"})
    assert (played.answer, bodies[0]["temperature"], "temperature" in bodies[-1]) == ("a", 0, False)
    played, _ = await run_one(picky, agent={"sampling": {"temperature": 0.5}})
    assert (played.stop_reason, "does not support 0.5" in played.stop_detail) == (StopReason.OUTAGE, True)
    played, bodies = await run_one(
        as_provider(claude, lambda _: instant("a")), agent={"sampling": {"temperature": 0.5, "topP": 1}}
    )
    assert (played.answer, bodies[-1]["temperature"]) == ("a", 0.5)


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (400, "prompt is too long: 210000 tokens > 200000 maximum"),
        (400, "This model's maximum context length is 128000 tokens. However, your messages resulted in 130000."),
        (400, "The input token count (34000) exceeds the maximum number of tokens allowed (32768)."),
        (400, "This model's maximum prompt length is 32768 but the request contains 34000 tokens."),
        (400, "the request exceeds the available context size"),
        (413, ""),
        (422, "Input validation error: `inputs` must have less than 4096 tokens. Given: 5000"),
        (400, "Content Exists Risk"),
        (400, "Output blocked by content filtering policy"),
        (400, "The response was filtered due to the prompt triggering Azure OpenAI's content management policy."),
    ],
)
async def test_a_refusal_of_the_question_counts_against_it(run_one, status, words):
    played, _ = await run_one(lambda _: reply(status, [{"error": {"message": words}}]))
    assert played.stop_reason is StopReason.REFUSED


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (400, "Your credit balance is too low to access the Anthropic API."),
        (400, "User location is not supported for the API use."),
        (400, "context deadline exceeded"),
        (400, "max_tokens must be at least 100000"),
        (402, "This request requires more credits, or fewer max_tokens."),
        (403, "Your account has been flagged under our content policy."),
        (413, "Request too large on tokens per minute (TPM): Limit 6000, Requested 9000"),
        (422, "Something new"),
    ],
)
async def test_any_other_refusal_is_an_outage_in_the_providers_words(run_one, status, words):
    played, _ = await run_one(
        lambda _: reply(status, [{"error": {"message": words}}]), agent={"limits": {"turnTokens": 99}}
    )
    assert (played.stop_reason, words in played.stop_detail) == (StopReason.OUTAGE, True)


@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        ("insufficient_system_resource", StopReason.OUTAGE),
        ("something_new", StopReason.OUTAGE),
        ("model_length", StopReason.TOKEN_LIMIT),
        ("content_filter: PROHIBITED_CONTENT", StopReason.REFUSED),
        ("eos", StopReason.ANSWERED),
    ],
)
async def test_only_a_known_finish_reason_ends_a_turn(run_one, no_backoff, finish, reason):
    played, _ = await run_one(lambda _: finishing(OPEN[Mode.INSTANT] + "<answer>4", finish))
    assert played.stop_reason is reason


async def test_spent_credit_stops_an_evaluation_and_resume_plays_those_tasks_again(stand_ins, tmp_path):
    credit = 12
    server = await stand_ins(
        chat_server(lambda _: instant("a") if len(server.requests) <= credit else out_of_credit(len(server.requests)))
    )
    (tmp_path / "t.csv").write_text("question,answer\n" + "".join(f"Q{n}?,a\n" for n in range(40)))
    model = ["--model-url", f"{server.url}/v1", "--model", "a", "--no-forced-modes", "--concurrency", 1]
    command = ["eval", tmp_path / "t.csv", *model, "--json"]
    stopped = await asyncio.to_thread(afm, *command, home=tmp_path, code=1)
    assert ("credit balance is too low" in stopped.stderr, len(server.requests)) == (True, 22)
    credit = 1000
    resumed = await asyncio.to_thread(afm, *command, "--resume", home=tmp_path)
    adaptive = json.loads(resumed.stdout)["models"][0]["adaptive"]
    assert (adaptive["accuracy"], adaptive["unscored"], len(server.requests)) == (1, 0, 50)


async def test_a_teacher_or_a_judge_without_credit_stops_its_job(stand_ins, tmp_path):
    def write(body):
        return instant("a") if question_of(body).startswith("Q") else out_of_credit()

    server = await stand_ins(chat_server(write))
    entries = {"m": chat_entry(server)}
    settings = Settings(home=tmp_path / "home", chat_models=entries, **chat_settings("judge", server))
    async with open_platform(settings, "default") as platform:
        tasks = [Task(id=str(number), question=f"Q{number}?", answers=["a"]) for number in range(20)]
        with pytest.raises(AfmError, match=r"same refusal: .*judge: .*credit balance"):
            await evaluate(platform, settings, tasks, "judge")
        with pytest.raises(AfmError, match=r"same refusal: chat/m: .*credit balance"):
            await distil(platform, settings, tmp_path, sums(*[2] * 100))


async def test_tasks_with_no_answer_do_not_hide_a_judge_without_credit(stand_ins, tmp_path):
    def write(body):
        if body["messages"][0]["role"] == "system":
            return out_of_credit()
        return "No mode." if question_of(body).startswith("Hard") else instant("a")

    server = await stand_ins(chat_server(write))
    settings = Settings(home=tmp_path / "home", chat_models={"m": chat_entry(server)}, **chat_settings("judge", server))
    tasks = [Task(id=str(n), question=f"{'Easy' if n % 4 else 'Hard'} {n}?", answers=["a"]) for n in range(24)]
    async with open_platform(settings, "default") as platform:
        with pytest.raises(AfmError, match=r"same refusal: .*judge: .*credit balance"):
            await evaluate(platform, settings, tasks, "judge", forced_modes=False)


async def test_teacher_runs_with_no_answer_do_not_hide_a_judge_without_credit(stand_ins, tmp_path):
    arrival = {}

    def write(body):
        if body["messages"][0]["role"] == "system":
            return out_of_credit()
        return "ANSWER: b" if arrival.setdefault(prompt_in(body).question, len(arrival)) % 4 else "I cannot say."

    server = await stand_ins(chat_server(write))
    settings = Settings(home=tmp_path / "home", chat_models={"m": chat_entry(server)}, **chat_settings("judge", server))
    async with open_platform(settings, "default") as platform:
        with pytest.raises(AfmError, match=r"same refusal: .*judge: .*credit balance"):
            await distil(platform, settings, tmp_path, sums(*[2] * 40), splits={"verifier": "judge"}, concurrency=1)
    assert len(arrival) == 14, "Ten were refused, and four between them got no answer"


async def test_resume_replays_what_was_stored_as_wrong_for_spent_credit(stand_ins, tmp_path, monkeypatch):
    refusals = {"a?": out_of_credit, "b?": lambda: error(400, "prompt is too long"), "c?": lambda: instant("a")}
    server = await stand_ins(chat_server(lambda body: refusals[question_of(body)]()))
    settings = Settings(home=tmp_path / "home", chat_models={"m": chat_entry(server)})
    tasks = [Task(id=name, question=f"{name}?", answers=["a"]) for name in "abc"]

    def blaming_the_question(status, body, *_):
        return Refused(
            f"The model's server refused the request (HTTP {status}: {json.loads(body)['error']['message']})"
        )

    async def right_answers(resume):
        server.requests.clear()
        findings = await evaluate(platform, settings, tasks, "exact", forced_modes=False, resume=resume)
        return round(3 * findings.models[0].adaptive.accuracy), sorted(map(question_of, bodies_at(server)))

    async with open_platform(settings, "default") as platform:
        with monkeypatch.context() as patch:
            patch.setattr("afm.client.chat.completions.failure_of", blaming_the_question)
            assert await right_answers(resume=True) == (1, ["a?", "b?", "c?"])
        refusals["a?"] = refusals["c?"]
        assert [await right_answers(resume=True) for _ in range(2)] == [(2, ["a?"]), (2, [])]


async def test_quick_refusals_do_not_stop_a_job_whose_slower_tasks_are_answered():
    streak, answer = RefusalStreak(), asyncio.get_running_loop().create_future()
    slow = asyncio.create_task(streak.watch("slow", lambda: answer, str))
    for number in range(10):
        await streak.watch(str(number), lambda: asyncio.sleep(0, "the provider refused the call"), str)
    following = asyncio.create_task(streak.watch("next", lambda: asyncio.sleep(0, "done"), str))
    await asyncio.sleep(0)
    answer.set_result("")
    assert await asyncio.gather(slow, following) == ["", "done"]


async def test_the_judge_is_paid_once_for_a_cut_off_reply_and_blames_only_a_refused_prediction(start, stand_ins):
    def write(body):
        case = body["messages"][1]["content"]
        return error(400, "Content Exists Risk") if "taboo" in case else finishing(CORRECT, "length")

    server = await stand_ins(chat_server(write))
    services = await start(**chat_settings("judge", server), judge_max_tokens=100, judge_extra={"temperature": 0})

    def score(question, prediction):
        case = ScoreRequest(verifier="judge", question=question, prediction=prediction, answers=["a"])
        return services.reward.score(case)

    with pytest.raises(Outage, match="Raise AFM_JUDGE_MAX_TOKENS, which is 100"):
        await score("Q?", "a")
    assert [(body["max_tokens"], body["temperature"]) for body in bodies_at(server)] == [(100, 0)]
    assert (await score("Q?", "taboo")).score == 0
    with pytest.raises(Outage, match="content filter"):
        await score("taboo?", "a")


async def test_sentences_are_chosen_for_a_page_that_the_summariser_will_not_take(stand_ins, services, tmp_path):
    def write(body):
        page = body["messages"][1]["content"]
        return error(400, "Content Exists Risk") if "taboo" in page else out_of_credit() if "dear" in page else "Gist."

    server = await stand_ins(chat_server(as_provider(gpt5, write)))
    async with open_upstream_clients(
        Settings(home=tmp_path / "home", **chat_settings("summary", server)), services.store
    ) as out:
        request, summaries = CrawlRequest(urls=["https://pages.example/"]), PageSummariser(out)

        def summary_of(text):
            return summaries.of([Page(url=request.urls[0], text=text)], request, out.caller_of(request))

        assert (await summary_of("A page."), await summary_of("A taboo.")) == ("Gist.", "A taboo.")
        with pytest.raises(Outage, match=r"summariser: .*credit balance"):
            await summary_of("A dear page.")
