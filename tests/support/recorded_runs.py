"""Reduces an imported teacher run to tuples that a test can compare."""

import json


def outline(run):
    """Each step as its act and what it says."""
    return [
        (step.act, *((made.tool, json.loads(made.arguments_json), made.result) for made in step.exchanges))
        if step.exchanges
        else (step.act, step.text, *filter(None, [step.score]))
        for step in run.steps
    ]
