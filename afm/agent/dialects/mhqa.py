"""Chain-of-Agents' multi-hop agent: it follows a chain of facts through a corpus, one search at a time."""

import json
from types import MappingProxyType

from afm.agent.dialects.base import ToolResult
from afm.agent.dialects.roles import START, TOOL, RoleDialect
from afm.core.habits import Limits, ToolHabits, ToolName
from afm.core.trajectory import Sampling, ToolCall

_PREAMBLE = """\
Answer the question below, which may take several facts that lead to one another. Put each kind of step between its \
tags, and before every step, reason between <think> and </think>.

<plan>: start with this. List the facts that you need, in order.
<reflection>: say what you have learned and what is missing. Then search on, plan again, or answer if you are sure.
<answer>: end with this, in a few words. Put | between several answers.

Use one tool at a time, and wait for its result, which comes between <observation> and </observation>. Close every \
tag, and use the tags for nothing else.

Tools:"""


class MultiHopDialect(RoleDialect):
    order = MappingProxyType(
        {
            START: ("plan",),
            "plan": (TOOL, "answer"),
            TOOL: (TOOL, "reflection", "answer"),
            "reflection": ("plan", TOOL, "answer"),
        }
    )
    tool_tags = MappingProxyType({"wiki_search": ToolName.SEARCH})
    preamble = _PREAMBLE
    tool_descriptions = MappingProxyType({ToolName.SEARCH: "<wiki_search>: one query. It returns passages."})
    limits = Limits(steps=8, output_tokens=8192, context_length=2048 + 8192)
    sampling = Sampling(temperature=0)
    tools = ToolHabits(offered=(ToolName.SEARCH,), search_results=3, snippet_characters=2000)

    def text_of(self, call: ToolCall, result: ToolResult) -> str:
        if not result.hits:
            return super().text_of(call, result)
        passages = (f"Doc {number} (Title: {hit.title})\n{hit.snippet}" for number, hit in enumerate(result.hits, 1))
        return json.dumps({"result": "\n\n".join(passages)}, ensure_ascii=False)
