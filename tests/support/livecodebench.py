"""A made-up row in LiveCodeBench's layout, for the tests of the task readers."""

import base64
import json
import pickle
import zlib

CASE = json.dumps([{"input": "2\n", "output": "4\n"}])
LCB = {"question_content": "Q?", "public_test_cases": CASE, "difficulty": "easy", "starter_code": "class Solution:"}


def packed(value):
    """As LiveCodeBench stores its private test cases."""
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()
