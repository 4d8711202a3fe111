"""The snippet that tests a program's functions. The sandbox gets this file as text, with the prelude as a module.

The program runs in a child that is forked before the tests are read, and that has no way to the report. Only plain
values cross between the two. So the program cannot read the tests, end them early, patch what they call, or pass
with an object that equals everything.
"""

import ast
import builtins
import ctypes
import importlib
import io
import json
import operator
import os
import pickle
import re
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

from afm_services.reward.code import prelude

LONG_INTEGER = "\0integer"
"""The key under which an integer too long for the service's JSON writer travels as text."""

_PLAIN: tuple[type[Any], ...] = (type(None), bool, int, float, str, bytes, bytearray, list, tuple, dict, set, frozenset)
_BY_TEXT = {"builtins.complex", "decimal.Decimal", "fractions.Fraction"}
_BY_PARTS: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "builtins.range": lambda value: (value.start, value.stop, value.step),
    "collections.deque": lambda value: (list(value),),
    "datetime.date": lambda value: value.timetuple()[:3],
    "datetime.datetime": lambda value: (*value.timetuple()[:6], value.microsecond),
    "datetime.timedelta": lambda value: (value.days, value.seconds, value.microseconds),
}
_ACTIONS: dict[str, Callable[..., Any]] = {
    "call": lambda target, arguments, keywords: (target(*arguments, **keywords), arguments),
    "getattr": getattr,
    "setattr": setattr,
    "getitem": operator.getitem,
    **{action.__name__: action for action in (bool, len, str, iter, next)},
}
_SET_DUMPABLE = 4


class UnusableTests(BaseException):
    """The tests are at fault. Neither this nor ProgramEnded is caught by a test's `except Exception`."""


class ProgramEnded(BaseException):
    """The program has ended, or no longer makes sense."""


class Channel:
    """One end of the pipes between the two processes. An object of the program's crosses it as a number."""

    def __init__(self, incoming: int, outgoing: int, is_program: bool) -> None:
        self.incoming: BinaryIO = os.fdopen(incoming, "rb")
        self.outgoing: BinaryIO = os.fdopen(outgoing, "wb")
        self.is_program = is_program
        self.objects: list[Any] = []
        self.is_broken = False
        self.calls = 0

    def send(self, value: Any) -> None:
        data = io.BytesIO()
        type("Writer", (pickle.Pickler,), {"persistent_id": staticmethod(self._describe)})(data, 5).dump(value)
        self.outgoing.write(data.getvalue())
        self.outgoing.flush()

    def receive(self) -> Any:
        hooks = {"persistent_load": staticmethod(self._rebuild), "find_class": None}
        return type("Reader", (pickle.Unpickler,), hooks)(self.incoming).load()

    def ask(self, *request: Any) -> Any:
        try:
            self.send(request)
            raised, value = self.receive()
        except Exception:  # noqa: BLE001
            self.is_broken = True
            raise ProgramEnded("the program ended before it answered") from None
        if raised:
            kind = getattr(builtins, str(raised), None)
            raise (kind if isinstance(kind, type) and issubclass(kind, Exception) else Exception)(str(value))
        return value

    def _describe(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return None
        kind = f"{type(value).__module__}.{type(value).__name__}"
        if isinstance(value, RemoteObject):
            return "object", value._number
        if kind in _BY_TEXT:
            return kind, str(value)
        if kind in _BY_PARTS:
            return kind, _BY_PARTS[kind](value)
        if kind == "numpy.ndarray" and not self.is_program:
            raise UnusableTests("they pass the program an array, and only plain values can be passed")
        if kind.startswith("numpy.") and hasattr(value, "tolist"):
            return "plain", value.tolist()
        if base := next((plain for plain in _PLAIN[1:] if isinstance(value, plain)), None):
            return "plain", base(value)
        if not self.is_program:
            raise UnusableTests(f"they pass the program a {type(value).__name__}, and only plain values can be passed")
        self.objects.append(value)
        return "object", len(self.objects) - 1

    def _rebuild(self, description: Any) -> Any:
        kind, value = description
        if kind in _BY_TEXT or kind in _BY_PARTS:
            module, _, name = kind.partition(".")
            return getattr(importlib.import_module(module), name)(*(value if kind in _BY_PARTS else [str(value)]))
        if kind == "object":
            return self.objects[value] if self.is_program else RemoteObject(self, int(value))
        return value


class RemoteObject:
    """An object of the program's, as the tests see it. It equals nothing but itself."""

    __slots__ = ("_channel", "_number")

    def __init__(self, channel: Channel, number: int) -> None:
        object.__setattr__(self, "_channel", channel)
        object.__setattr__(self, "_number", number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._channel.calls += 1
        result, afterwards = self._channel.ask("call", self, arguments, keywords)
        for argument, changed in zip(arguments, afterwards, strict=True):
            if isinstance(argument, list):
                argument[:] = changed
            elif isinstance(argument, dict | set):
                argument.clear()
                argument.update(changed)
        return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        return self._channel.ask("getattr", self, name)


def _forwarding(action: str) -> Callable[..., Any]:
    return lambda remote, *arguments: remote._channel.ask(action, remote, *arguments)


for _action in ("getitem", "setattr", "bool", "len", "str", "iter", "next"):
    setattr(RemoteObject, f"__{_action}__", _forwarding(_action))


def _serve_program(channel: Channel) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(null, stream)
    module = sys.modules["solution"] = type(sys)("solution")

    def load(sources: list[str], wanted: set[str]) -> dict[str, Any]:
        for source in sources:
            exec(compile(source, "solution.py", "exec"), vars(module))
        return {name: value for name, value in vars(module).items() if name in wanted}

    actions: dict[str, Callable[..., Any]] = {**_ACTIONS, "load": load, "preload": prelude.preload_names}
    while True:
        action, *arguments = channel.receive()
        try:
            channel.send(("", actions[action](*arguments)))
        except Exception as error:  # noqa: BLE001
            kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            channel.send((kind.__name__, str(error)))


def _call_each(channel: Channel, program: str, fn_name: str, inputs: list[list[Any]]) -> list[Any]:
    channel.ask("preload")
    names = channel.ask("load", [program], {fn_name, "Solution"})
    method = getattr(names["Solution"](), fn_name, None) if "Solution" in names else None
    function = names.get(fn_name) if method is None else method
    if function is None:
        raise NameError(f"the program has no {fn_name}")
    return [function(*arguments) for arguments in inputs]


def _run_asserts(channel: Channel, program: str, test: str, entry_point: str, prompt: str) -> list[Any]:
    try:
        tree = ast.parse(test, "tests.py")
    except (SyntaxError, ValueError) as error:
        raise UnusableTests(f"they are neither JSON nor Python: {error}") from None
    nodes = list(ast.walk(tree))
    mentioned = {node.id for node in nodes if isinstance(node, ast.Name)}
    scope: dict[str, Any] = {"__name__": "__main__", **_helpers_in(prompt)}
    for node in nodes:  # Tests may count on the program's imports, but they get the real modules.
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in ("math", "re", "random", "string"):
            scope.setdefault(node.value.id, importlib.import_module(node.value.id))  # type: ignore[attr-defined]
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    uncalled = [function for function in functions if function.name not in mentioned]
    checks = [function.name for function in uncalled if function.name == "check"]
    if checks and not entry_point:
        raise UnusableTests("they define check, and no entry_point says what to call it with")

    entry = entry_point.partition("(")[0].partition(".")[0] or "".join(re.findall(r"(?m)^def (\w+)", prompt)[-1:])
    wanted = (mentioned - set(scope) - set(dir(builtins))) | ({entry} if entry else set())
    theirs = {
        name: value for name, value in dict(channel.ask("load", [prompt + program], wanted)).items() if name in wanted
    }
    scope.update(theirs)
    vars(sys.modules.setdefault("solution", type(sys)("solution"))).update(theirs)
    _run_top_level(tree, scope)
    if checks:
        scope["check"](eval(entry_point, scope))
    for function in uncalled:
        if function.name.startswith("test") and not function.args.args:
            scope[function.name]()
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.name in scope:
            _run_test_class(scope[node.name])
    is_read = (scope.get(name) is value and not isinstance(value, RemoteObject) for name, value in theirs.items())
    if not (channel.calls or any(is_read)):
        raise UnusableTests(
            "they pass without using the program; if its function has a built-in's name, give an entry_point"
        )
    return []


def _run_top_level(tree: ast.Module, scope: dict[str, Any]) -> None:
    """Only the tests themselves can raise SystemExit here. Test classes are run afterwards, so their runner is not."""
    if "unittest" in ast.dump(tree):
        importlib.import_module("unittest").main = lambda *_, **__: None  # type: ignore[attr-defined]
    try:
        exec(compile(tree, "tests.py", "exec"), scope)
    except SystemExit as ending:
        if ending.code:
            raise


def _run_test_class(tests: type) -> None:
    unittest = sys.modules.get("unittest")
    if unittest and issubclass(tests, unittest.TestCase):
        unittest.defaultTestLoader.loadTestsFromTestCase(tests).debug()
    elif tests.__name__.startswith("Test"):
        for name in (name for name in dir(tests) if name.startswith("test")):
            case = tests()
            getattr(case, "setup_method", lambda: None)()
            getattr(case, name)()


def _helpers_in(prompt: str) -> dict[str, Any]:
    """A prompt stops inside the function to be written, which may or may not have a docstring."""
    for ending in ("", "\n    pass", "\n        pass"):
        try:
            code = compile(prompt + ending, "prompt.py", "exec")
        except SyntaxError:
            continue
        scope: dict[str, Any] = {}
        exec(code, scope)
        return scope
    return {}


def _run_tests(channel: Channel, harness_input: dict[str, Any]) -> str:
    try:
        results = (
            _call_each(channel, **harness_input)
            if "fn_name" in harness_input
            else _run_asserts(channel, **harness_input)
        )
        if channel.is_broken:
            raise ProgramEnded("the program ended before it answered")
        return json.dumps({"results": results})
    except UnusableTests as reason:
        return json.dumps({"unusable": str(reason)})
    except BaseException as error:  # noqa: BLE001
        place, trace = "", error.__traceback__
        while trace:
            place = (
                f" at line {trace.tb_lineno} of the tests" if trace.tb_frame.f_code.co_filename == "tests.py" else place
            )
            trace = trace.tb_next
        kind = "Failed" if isinstance(error, ProgramEnded) else type(error).__name__
        return json.dumps({"failure": f"{kind}{place}: {str(error)[:300]}".removesuffix(": ")})


def _main() -> None:
    requests, replies = os.pipe(), os.pipe()
    ctypes.CDLL(None).prctl(_SET_DUMPABLE, 0)
    sys.set_int_max_str_digits(prelude.MAX_DIGITS)
    if not os.fork():
        try:
            prelude.raise_limits()
            os.close(requests[1])
            _serve_program(Channel(requests[0], replies[1], is_program=True))
        finally:
            os._exit(0)
    os.close(requests[0])
    os.close(replies[1])
    report = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    program, harness_input = json.load(
        sys.stdin, object_hook=lambda value: int(value[LONG_INTEGER]) if LONG_INTEGER in value else value
    )
    verdict = _run_tests(Channel(replies[0], requests[1], is_program=False), {"program": program, **harness_input})
    with os.fdopen(report, "w") as file:
        file.write(verdict)
    os._exit(0)


if __name__ == "__main__":
    _main()
