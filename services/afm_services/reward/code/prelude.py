"""What a program may count on when LiveCodeBench grades it. The sandbox gets this file as text."""

import ast
import builtins
import contextlib
import importlib
import sys

MAX_DIGITS = 50_000
MAX_RECURSION = 50_000

# Where two of these have one name, the later has it.
_MODULES = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random", "statistics"),
    *("itertools", "functools", "operator", "io", "sys", "json", "typing"),
)


def raise_limits() -> None:
    sys.set_int_max_str_digits(MAX_DIGITS)
    sys.setrecursionlimit(MAX_RECURSION)


def preload_names() -> None:
    """They become built-ins, so that `operator.add` is never taken for an `add` that the program failed to define."""
    names: dict[str, object] = {}
    modules = {name: importlib.import_module(name) for name in _MODULES}
    for module in modules.values():
        public = getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])
        names |= {name: getattr(module, name) for name in public}
    vars(builtins).update(names | modules | vars(builtins))


def run_script(program: str) -> None:
    raise_limits()
    preload_names()
    tree = ast.parse(program, "solution.py")
    try:
        code = compile(tree, "solution.py", "exec")
    except SyntaxError:  # The grader runs a script as a function's body, where `return` and `nonlocal` are legal.
        wrapper = ast.parse("def _script(): pass\n_script()")
        imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        vars(wrapper.body[0])["body"] = [node for node in tree.body if node not in imports]
        wrapper.body[:0] = imports
        code = compile(wrapper, "solution.py", "exec")
    script = type(sys)("__main__")
    vars(script).update(__file__=sys.argv[0], __builtins__=builtins, _harness=sys.modules["__main__"])
    sys.modules["__main__"] = script
    with contextlib.suppress(SystemExit):
        exec(code, vars(script))
