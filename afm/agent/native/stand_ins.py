"""Chat templates of ours, for a model that has none, or whose own knows no tools."""

from dataclasses import replace

from afm.text.chat_template import ChatTemplate

# It runs before the model's own template, and leaves it only system, user and assistant messages of plain text.
_TOOLS_AS_TEXT = r"""
{%- set afm = namespace(messages=[], system='', results=[]) %}
{%- if tools %}
    {%- set afm.system = 'You can call these tools:\n' ~ tools | map(attribute='function') | map('tojson') | join('\n')
        ~ '\nTo call one, write <tool_call>\n{"name": "TOOL", "arguments": {"PARAMETER": VALUE}}\n</tool_call>' %}
{%- endif %}
{%- for one in messages %}
    {%- set turn = namespace(parts=[one.content] if one.content else []) %}
    {%- if one.role == 'system' and loop.first %}
        {%- set afm.system = (turn.parts + [afm.system]) | select | join('\n\n') %}
    {%- elif one.role == 'tool' %}
        {%- set afm.results = afm.results + ['<tool_response>\n' ~ one.content ~ '\n</tool_response>'] %}
        {%- if loop.last or loop.nextitem.role != 'tool' %}
            {%- set afm.messages = afm.messages + [{'role': 'user', 'content': afm.results | join('\n')}] %}
            {%- set afm.results = [] %}
        {%- endif %}
    {%- else %}
        {%- for call in one.tool_calls or [] %}
            {%- set written = {'name': call.function.name, 'arguments': call.function.arguments} | tojson %}
            {%- set turn.parts = turn.parts + ['<tool_call>\n' ~ written ~ '\n</tool_call>'] %}
        {%- endfor %}
        {%- set afm.messages = afm.messages + [dict(one, content=turn.parts | join('\n'), tool_calls=[])] %}
    {%- endif %}
{%- endfor %}
{%- if not afm.system %}
    {%- set messages = afm.messages %}
{%- elif TAKES_SYSTEM %}
    {%- set messages = [{'role': 'system', 'content': afm.system}] + afm.messages %}
{%- elif afm.messages[0].role != 'user' %}
    {%- set messages = [{'role': 'user', 'content': afm.system}] + afm.messages %}
{%- else %}
    {%- set opening = afm.system ~ '\n\n' ~ afm.messages[0].content %}
    {%- set messages = [{'role': 'user', 'content': opening}] + afm.messages[1:] %}
{%- endif %}
{%- set tools = none %}
""".lstrip()

_PLAIN = r"""
{%- for one in messages %}
    {{- '<|' ~ one.role ~ '|>\n' }}
    {%- if one.reasoning_content %}{{ '<think>\n' ~ one.reasoning_content ~ '\n</think>\n' }}{% endif %}
    {{- one.content ~ '<|end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}
""".strip()


def with_tools_as_text(template: ChatTemplate, takes_system: bool) -> ChatTemplate:
    """It is a whole template, so a checkpoint that carries it shows tools in the same way in any other program."""
    opening = _TOOLS_AS_TEXT.replace("TAKES_SYSTEM", str(takes_system).lower())
    return replace(template, source=opening + template.source, tool_use_source="")


def shows_tools_as_text(template: ChatTemplate) -> bool:
    return template.source.startswith(_TOOLS_AS_TEXT.partition("\n")[0])


PLAIN_ROLES = ChatTemplate(_PLAIN)
PLAIN_TEMPLATE = with_tools_as_text(PLAIN_ROLES, takes_system=True)
