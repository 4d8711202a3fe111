"""The one way from messages to tokens, in any dialect, and the checks of a checkpoint's chat template."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from afm.agent.dialects import dialect_named
from afm.agent.formats import Escape, Format, Piece
from afm.agent.native.format import NativeFormat
from afm.agent.native.stand_ins import shows_tools_as_text
from afm.agent.native.template_traits import ReplyTraits, reply_traits, role_traits
from afm.agent.tag_format import TagFormat
from afm.core.errors import InvalidInput
from afm.core.habits import NATIVE, Habits
from afm.core.messages import MAX_CONVERSATION_CHARACTERS, Conversation, ToolDescription
from afm.core.trajectory import Author, Branch, Mode, Segment
from afm.text.chat_template import TEMPLATE_FILE, ChatTemplate
from afm.text.escaping import Escaper

MAX_BRANCH_CHARACTERS = 16 * MAX_CONVERSATION_CHARACTERS

STAND_IN_NOTE = (
    "The model's chat template has no tools, so they are described in the system message, and called as JSON between "
    "<tool_call> and </tool_call>. The model may need SFT to learn that. Its checkpoints carry the extended template."
)


class Encoder(Protocol):
    control_tokens: tuple[str, ...]

    def encode(self, text: str) -> tuple[int, ...]: ...


def template_of(policy: object) -> ChatTemplate | None:
    """Only a policy that is a checkpoint has one."""
    return getattr(policy, "template", None)


def format_for(
    habits: Habits, template: ChatTemplate | None, escape: Escape, caller_tools: Sequence[ToolDescription]
) -> Format:
    return (NativeFormat if habits.dialect == NATIVE else TagFormat)(habits, template, escape, caller_tools)


class Renderer:
    """Without a tokenizer its segments are text alone, and without a template they are in a plain format of ours."""

    def __init__(self, habits: Habits, tokenizer: Encoder | None = None, template: ChatTemplate | None = None) -> None:
        self._habits = habits
        self._tokenizer = tokenizer
        self._template = template
        self._escape = Escaper([*dialect_named(habits.dialect).tags, *(tokenizer.control_tokens if tokenizer else ())])

    @classmethod
    def load(cls, checkpoint: Path, habits: Habits | None = None) -> "Renderer":
        from afm.text.tokenizer import Tokenizer  # Only the services' extra brings its library.

        return cls(habits or Habits.load(checkpoint), Tokenizer.load(checkpoint), ChatTemplate.load(checkpoint))

    def branches(self, conversation: Conversation, given_messages: int = 0) -> tuple[Branch, ...]:
        """Each assistant message after the given ones is the model's once, with its end token.

        It follows the very prompt that the agent loop would make of the messages before it. Where that prompt does
        not extend the text so far, because the template has rewritten some of it, a new branch starts.
        """
        messages = conversation.messages
        dialect = format_for(self._habits, self._template, self._escape, conversation.tools)
        branches: list[list[Piece]] = []
        shown, characters = "", 0
        follows_call = False
        for prompt, reply in dialect.replies(messages, given_messages):
            if branches and prompt.startswith(shown):
                branches[-1].append((Author.TOOL if follows_call else Author.PROMPT, prompt[len(shown) :]))
            else:
                branches.append([(Author.PROMPT, prompt)])
                if (characters := characters + len(prompt)) > MAX_BRANCH_CHARACTERS:
                    raise InvalidInput(
                        f"The chat template rewrites this conversation so often that its branches take more than "
                        f"{MAX_BRANCH_CHARACTERS:,} characters. Split it into shorter ones"
                    )
            branches[-1] += reply
            written = "".join(text for _, text in reply)
            shown, follows_call = (
                prompt + written,
                isinstance(dialect, NativeFormat) and bool(dialect.read_turn(written).calls),
            )
        return tuple(
            Branch(segments=tuple(self._segment(*piece) for piece in pieces if piece[1])) for pieces in branches
        )

    def _segment(self, author: Author, text: str) -> Segment:
        return Segment(author=author, text=text, token_ids=self._tokenizer.encode(text) if self._tokenizer else ())


def check_template(habits: Habits, folder: Path) -> list[str]:
    """Raises InvalidInput if the dialect cannot speak to the model in this folder. Returns notes for its user."""
    if habits.dialect != NATIVE:
        return []
    return [STAND_IN_NOTE] if shows_tools_as_text(_traits_in(folder).template) else []


def fitted_habits(habits: Habits, folder: Path) -> Habits:
    """With only the modes that the model in this folder has."""
    if habits.dialect != NATIVE or _traits_in(folder).thinking_start is not None:
        return habits
    modes = {mode: words for mode, words in habits.forced_prefixes.items() if mode is not Mode.REASONING}
    return habits.model_copy(update={"forced_prefixes": modes})


def save_fitted(habits: Habits, checkpoint: Path) -> None:
    """Saves the agent settings, and the template that the model is spoken to in if that is not its own."""
    fitted_habits(habits, checkpoint).save(checkpoint)
    if check_template(habits, checkpoint):
        (checkpoint / TEMPLATE_FILE).write_text(_traits_in(checkpoint).template.source, encoding="utf-8")


def _traits_in(folder: Path) -> ReplyTraits:
    template = ChatTemplate.load(folder)
    if template is None:
        raise InvalidInput(
            "The native dialect needs a chat template, and this model has none. "
            "Choose its instruction-tuned version, or a tag dialect such as a2fm"
        )
    if not role_traits(template).answer_end:
        raise InvalidInput(
            "This model's chat template ends a reply with no token that the native dialect can find. "
            "Choose another model, or a tag dialect such as a2fm"
        )
    return reply_traits(template)
