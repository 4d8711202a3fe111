"""Finding the program in a reply."""

from textwrap import indent

import pytest

from afm.text.code_fences import fenced_blocks, final_program, runnable_code

CODE = "def twice(n):\n\n    return 2 * n\n"


@pytest.mark.parametrize(
    "reply",
    [
        CODE,
        f"{CODE}```",
        f"{CODE.rstrip()}```",
        f"```python\n{CODE.rstrip()}```</answer>",
        f"{CODE}```\nThis doubles it.",
        f"{CODE}```\nIt prints:\n```\n8\n```",
        f"<think>Easy.</think>```python\n{CODE}```",
        f"<think>Try\n```python\nwrong(\n</think>\n```\n{CODE}```",
        f"<think>\n```python\nwrong()\n```\n</think>\n{CODE}",
        f"<think>\n```python\n{CODE}```\n</think>That is all.",
        f"Easy.</think>\n{CODE}```",
        f"Here is `twice`. ```python\n{CODE}```",
        f"<answer>```py\n{CODE}```</answer>",
        f"Here:\n```\n{CODE}",
        f"# Solution\n```\n{CODE}```",
        f"```python\n{CODE.rstrip()}```\nDone.",
        f"```python\nwrong(\n```python\n{CODE}```",
        f"```python\n{CODE}```\n```\n8\n```\n```text\n8\n```",
        f"```python\n{CODE}```\n```",
        f'```Python3 title="a.py"\n{CODE}```',
        f"````python\n{CODE}````",
        f"~~~python\n{CODE}~~~",
        f"```python\n{CODE}```\n".replace("\n", "\r\n"),
        "1. Write it:\n" + indent(f"```python\n{CODE}```\n", "   ") + "2. Run it.",
        "- a\n  - b\n" + indent(f"```python\n{CODE}```\n", " " * 8),
        "- Write:\n" + indent(f"```python\n{CODE}```\n", "\t"),
        "1. ```python\n" + indent(f"{CODE}```\n", "   "),
        "1. Like so: ```python\n" + indent(f"{CODE}```\n", "    "),
        indent(f"```python\n{CODE}```\n", "> ", lambda line: True),
        f"  ```python\n{CODE}  ```",
    ],
)
def test_the_program_is_found_as_models_fence_it(reply):
    assert final_program(reply).replace("\r", "").strip("\n") == CODE.strip("\n")


@pytest.mark.parametrize(
    "code",
    [
        "    return 2 * n\n",
        'def f():\n    """As in\n    ```\n    f()\n    ```\n    """\n',
        'print("```", "</think>")\n',
    ],
)
def test_the_codes_own_indentation_and_marks_are_kept(code):
    assert final_program(f"```python\n{code}```") == runnable_code(f"\n```python\n{code}```") == code


def test_a_fence_that_is_only_mentioned_opens_nothing():
    assert fenced_blocks("Use a ```py fence.\nOr ```x``` inline.\n") == []
