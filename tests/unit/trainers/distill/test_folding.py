"""Folding the calls of a system of agents into one agent's steps."""

import json

from afm.agent.recording.recorder import RecordedCall
from afm.core.cost import Usage
from afm.core.messages import Conversation, Message, ToolCall, ToolDescription
from afm.readers.runs.builder import NO_RESULT
from afm_trainers.distill.folding import folded_steps


class Agent:
    """Notes each of its calls in the list that all the agents share."""

    def __init__(self, calls, instructions, asked, *tools):
        self.calls, self.tools = calls, tuple(ToolDescription(name=name) for name in tools)
        self.messages = [Message(role="system", content=instructions), Message(role="user", content=asked)]

    def says(self, content="", **called):
        made = [ToolCall(id=name, name=name, arguments_json=json.dumps(given)) for name, given in called.items()]
        reply = Message(role="assistant", content=content, tool_calls=made)
        conversation = Conversation.model_construct(messages=tuple(self.messages), tools=self.tools)
        self.calls.append(RecordedCall(conversation, reply, Usage(), 0))
        self.messages.append(reply)
        return self

    def gets(self, **results):
        self.messages += [Message(role="tool", content=text, tool_call_id=name) for name, text in results.items()]
        return self

    def is_told(self, text):
        self.messages.append(Message(role="user", content=text))
        return self


def folded(calls, answer, *offered):
    return [
        (step.act, step.text or [(made.tool, made.error or made.result) for made in step.exchanges])
        for step in folded_steps(calls, answer, offered)
    ]


def test_delegated_work_stands_in_place_of_its_call_and_a_real_call_beside_it_stays():
    calls = []
    manager = Agent(calls, "Manage.", "How old is Oban?", "research", "today")
    manager.says(research={"request": 'Find "Oban"'}, today={})
    researcher = Agent(calls, "Research.", json.dumps({"request": 'Find "Oban"'}), "search")
    researcher.says("I search.", search={"q": "Oban"}).gets(search="Since 1794").says("It dates from 1794.")
    manager.gets(research="It dates from 1794.", today="1994").says("200")
    assert folded(calls, "200", "today", "web_search") == [
        ("plan", 'Find "Oban"'),
        ("call", [("today", "1994")]),
        ("think", "I search."),
        ("call", [("web_search", "Since 1794")]),
        ("reflect", "It dates from 1794."),
        ("answer", "200"),
    ]


def test_a_handoff_leaves_no_call():
    calls = []
    triage = Agent(calls, "Route.", "Refund me.", "transfer_to_billing").says(transfer_to_billing={})
    billing = Agent(calls, "Bill.", "Refund me.", "refund")
    billing.messages += triage.gets(transfer_to_billing="ok").messages[2:]
    billing.says(refund={"order": 7}).gets(refund="Done").says("Refunded.")
    assert folded(calls, "", "refund") == [("call", [("refund", "Done")]), ("answer", "Refunded.")]


def test_a_model_that_a_real_tool_uses_is_left_out():
    calls = []
    reader = Agent(calls, "Read.", "What is on it?", "read").says(read={"url": "https://a.example"})
    Agent(calls, "Summarise.", "https://a.example says much.").says("Much.")
    reader.gets(read="Much.").says("The answer is: much")
    steps = [("call", [("read", "Much.")]), ("reflect", "The answer is: much"), ("answer", "much")]
    assert folded(calls, "much", "read") == steps


def test_results_in_the_users_name_are_found_and_a_call_in_mere_words_is_not_taken_for_a_thought():
    calls = []
    agent = Agent(calls, "Solve.", "2+2?", "add", "final_answer").says(add={"a": 2, "b": 2})
    agent.is_told("Observation:\n4").says(final_answer={"answer": "4"})
    assert folded(calls, "4", "add") == [("call", [("add", "4")]), ("answer", "4")]

    calls = []
    Agent(calls, "Solve.", "2+2?").says("Action: add 2 2").is_told("Observation: 4").says("4")
    assert ("call", [("", NO_RESULT)]) in folded(calls, "4")
