"""Reads AFM's SFT rows: LLaMA-Factory's Alpaca layout, with a whole trajectory as the response."""

from afm.core.errors import InvalidInput
from afm.readers.row import Row
from afm.readers.runs.builder import RunBuilder, text_of
from afm.readers.runs.tagged import are_instructions, is_tagged, question_in, read_tagged

KEYS = ("output", "response")


def read_alpaca(row: Row) -> RunBuilder:
    response = row.required(*KEYS)
    if not (isinstance(response, str) and is_tagged(response)):
        raise InvalidInput("its output is in no dialect: it has no <plan>, <classification> or <answer> block")
    builder = read_tagged(response)
    instruction, subject = text_of(row.first_of("instruction", "prompt")), text_of(row.first_of("input"))
    if subject.strip() and are_instructions(instruction):
        builder.question = subject
    else:
        builder.question = question_in("\n\n".join(filter(str.strip, (instruction, subject))))
    return builder
