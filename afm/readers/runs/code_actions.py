"""What the Python of a smolagents CodeAgent does. It is parsed, and never run."""

import ast
import re
import warnings

from afm.agent.dialects.tool_calls import MAX_CALL_CHARACTERS
from afm.core.habits import ToolName
from afm.readers.runs.calls import FINAL_ANSWER, LoggedCall, as_built_in

ANSWER_CALL = re.compile(rf"\b{FINAL_ANSWER}\((?:answer ?= ?(?!=))?")


class CodeAction:
    def __init__(self, code: str) -> None:
        self.code = code
        try:
            with warnings.catch_warnings(action="ignore"):
                self._statements = ast.parse(code).body if len(code) <= MAX_CALL_CHARACTERS else []
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            self._statements = []

    @property
    def only_answers(self) -> bool:
        match self._statements:
            case [ast.Expr(ast.Call(ast.Name(name), arguments, keywords))] if name == FINAL_ANSWER:
                given = [*arguments, *(keyword.value for keyword in keywords)]
                return all(isinstance(value, ast.Constant | ast.Name) for value in given)
        return False

    @property
    def calls(self) -> list[LoggedCall]:
        """Code that only shows what one search or one page gives is a call of that tool."""
        match self._statements:
            case [ast.Expr(ast.Call(ast.Name("print"), [call]))] | [ast.Expr(call)] | [ast.Assign(value=call)]:
                found = _tool_call(call)
            case [ast.Assign([ast.Name(kept)], call), ast.Expr(ast.Call(ast.Name("print"), [*_, ast.Name(shown)]))]:
                found = _tool_call(call) if kept == shown else None
            case _:
                found = None
        # The sandbox has no final_answer, whose value the log shows as if it had been printed.
        return [found or LoggedCall(name=ToolName.CODE.value, arguments={"code": ANSWER_CALL.sub("print(", self.code)})]


def _tool_call(node: ast.expr) -> LoggedCall | None:
    arguments: object
    match node:
        case ast.Call(ast.Name(name), [ast.Constant(str() as value)], []):
            arguments = value
        case ast.Call(ast.Name(name), [], keywords):
            arguments = {
                word.arg: word.value.value for word in keywords if word.arg and isinstance(word.value, ast.Constant)
            }
            if len(arguments) < len(keywords):
                return None
        case _:
            return None
    return LoggedCall(name=name, arguments=arguments) if as_built_in(name, arguments) else None
