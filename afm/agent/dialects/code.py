"""Chain-of-Agents' code and mathematics agent: one plan, then rounds of code and reflection."""

from types import MappingProxyType

from afm.agent.dialects.base import Round
from afm.agent.dialects.roles import START, TOOL, RoleDialect, call_of
from afm.core.habits import Limits, ToolHabits, ToolName
from afm.core.trajectory import Sampling, ToolCall
from afm.text.code_fences import PYTHON_TAGS, fenced_blocks

_PREAMBLE = """\
Solve the problem below, and use code to compute and to test your ideas. Put each kind of step between its tags, and \
before every call and the answer, reason between <think> and </think>.

<plan>: start with this, once. Say how you will go about it.
<reflection>: after each result, say what it shows and what to do next.
<answer>: end with this. For a programming problem, give the whole program in a ```py fence. For a mathematical one, \
give the result in \\boxed{}.

Use one tool at a time, and wait for its result, which comes between <observation> and </observation>. Close every \
tag, and use the tags for nothing else.

Tools:"""


class CodeDialect(RoleDialect):
    order = MappingProxyType(
        {START: ("plan",), "plan": (TOOL, "answer"), TOOL: ("reflection",), "reflection": (TOOL, "answer")}
    )
    tool_tags = MappingProxyType({"code": ToolName.CODE})
    preamble = _PREAMBLE
    tool_descriptions = MappingProxyType(
        {
            ToolName.CODE: "<code>: Python in a ```py fence, and then, if it reads input, that input in a ```sh fence. "
            "It returns what the program prints. Nothing carries over between runs."
        }
    )
    limits = Limits(steps=12, output_tokens=28_672, context_length=32_768)
    sampling = Sampling(temperature=0.6)
    tools = ToolHabits(offered=(ToolName.CODE,))

    def read_action(self, tag: str, body: str) -> Round:
        """The `sh` fence is the program's input. It never reaches a shell."""
        blocks = fenced_blocks(body)
        programs = [text for language, text in blocks if language in PYTHON_TAGS]
        if not programs:
            return (ToolCall(name=ToolName.CODE.value, error="Put the code in a ```py fence."),)
        stdin = "".join(text for language, text in blocks if language == "sh")
        return (call_of(ToolName.CODE, code="\n".join(programs), **({"stdin": stdin} if stdin else {})),)
