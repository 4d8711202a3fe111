"""Chain-of-Agents' web agent: it searches, reads pages, reflects, and checks its answer before it gives it."""

import json
from collections.abc import Sequence
from types import MappingProxyType

from afm.agent.dialects.base import Round, ToolResult
from afm.agent.dialects.roles import START, TOOL, RoleDialect, call_of
from afm.agent.dialects.tool_calls import MAX_CALLS
from afm.core.habits import Limits, ToolHabits, ToolName
from afm.core.trajectory import Sampling, ToolCall

LONGEST_STREAK = 4

# The released checkpoints know these warnings by their markers.
_STREAK_WARNING = (
    "|<BEGIN_OF_DUPLICATE_FUNCTION>|This would be the fifth use of one tool in a row, so it was not run. "
    "Reflect, or take another kind of step.|<END_OF_DUPLICATE_FUNCTION>|"
)
_PREAMBLE = """\
Answer the question below by researching it. You play a whole team, and put each member's words between its tags. \
Before every step, reason between <think> and </think>.

<plan>: start with this. Break the question into small questions. Write a new plan whenever the old one fails.
<reflection>: now and then, rate as good, average or poor how well your findings agree, how well the tools serve \
you, and how you are progressing. After any poor, plan again.
<suggested_answer>: your candidate, once the evidence supports one.
<double_check>: score the candidate from 1 to 4. At 3 or 4, answer. Otherwise plan again.
<answer>: end with this, short and definite.

Use one tool at a time, and wait for its result, which comes between <observation> and </observation>. Close every \
tag, and use the tags for nothing else.

Tools:"""


class WebDialect(RoleDialect):
    order = MappingProxyType(
        {
            START: ("plan",),
            "plan": (TOOL, "suggested_answer"),
            TOOL: (TOOL, "reflection", "suggested_answer"),
            "reflection": ("plan", TOOL, "suggested_answer"),
            "suggested_answer": ("double_check",),
            "double_check": ("plan", TOOL, "answer"),
        }
    )
    tool_tags = MappingProxyType({"web_search": ToolName.SEARCH, "crawl_page": ToolName.CRAWL})
    preamble = _PREAMBLE
    longest_streak = LONGEST_STREAK
    tool_descriptions = MappingProxyType(
        {
            ToolName.SEARCH: "<web_search>: one plain query. It lists pages, each with a URL and a snippet.",
            ToolName.CRAWL: "<crawl_page>: URLs with | between them. It returns what they say about your last query.",
        }
    )
    reminder = f"|<BEGIN_OF_DUPLICATE_CONTENT>|{RoleDialect.reminder}|<END_OF_DUPLICATE_CONTENT>|"
    limits = Limits(steps=36, turn_tokens=4096, output_tokens=36 * 4096, context_length=32_768)
    sampling = Sampling(top_p=0.9)
    tools = ToolHabits(offered=(ToolName.SEARCH, ToolName.CRAWL), search_results=10)

    def read_action(self, tag: str, body: str) -> Round:
        if tag == "web_search":
            return super().read_action(tag, body)
        urls = list(filter(None, map(str.strip, body.split("|")))) or [""]
        too_many = [ToolCall(error=f"Only the first {MAX_CALLS} pages are read.")] * (len(urls) > MAX_CALLS)
        return (*(call_of(ToolName.CRAWL, url=url) for url in urls[:MAX_CALLS]), *too_many)

    def settle_calls(self, calls: Round, earlier: Sequence[Round], in_a_row: int) -> Round:
        ran = [[call for call in made if not call.error] for made in earlier]
        streak = [made and made[0].name for made in ran[-LONGEST_STREAK:]]
        is_streak = in_a_row >= LONGEST_STREAK and streak == [calls[0].name] * LONGEST_STREAK
        if is_streak and calls[0].name in self.tool_tags.values():
            return (calls[0].model_copy(update={"error": _STREAK_WARNING}),)
        searches = [call for made in ran for call in made if call.name == ToolName.SEARCH]
        query = json.loads(searches[-1].arguments_json)["query"] if searches else ""
        return super().settle_calls(tuple(_guided(call, query) for call in calls), earlier, in_a_row)

    def text_of(self, call: ToolCall, result: ToolResult) -> str:
        if result.hits:
            return f"Found {len(result.hits)} results:\n\n## Web Results\n{result.text}"
        return call.error if call.error == _STREAK_WARNING else super().text_of(call, result)


def _guided(call: ToolCall, query: str) -> ToolCall:
    if call.name != ToolName.CRAWL:
        return call
    arguments = {"query": query, **json.loads(call.arguments_json)}
    return call.model_copy(update={"arguments_json": json.dumps(arguments, ensure_ascii=False)})
