"""An MCP tool's result, as the text that a model reads."""

import base64
import json
from contextlib import suppress

from mcp import types

_TEXT_ENDINGS = ("json", "xml", "yaml")


def text_of(result: types.CallToolResult) -> str:
    """Structured content is shown unless there is a text block, which by the protocol repeats it."""
    parts = [_text_of_block(block) for block in result.content]
    has_text = any(isinstance(block, types.TextContent) and block.text for block in result.content)
    if result.structured_content is not None and not has_text:
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(filter(None, parts))


def _text_of_block(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            return "\n".join(filter(None, [f"[{block.title or block.name}]({block.uri})", block.description]))
        case types.EmbeddedResource():
            return f"Resource {block.resource.uri}:\n{_text_of_resource(block.resource)}"
    return _not_shown(block.mime_type)


def _text_of_resource(resource: types.TextResourceContents | types.BlobResourceContents) -> str:
    if isinstance(resource, types.TextResourceContents):
        return resource.text
    media_type = (resource.mime_type or "binary data").partition(";")[0].strip().lower()
    if media_type.startswith("text/") or media_type.endswith(_TEXT_ENDINGS):
        with suppress(ValueError):
            return base64.b64decode(resource.blob).decode("utf-8-sig")
    return _not_shown(media_type)


def _not_shown(media_type: str) -> str:
    return f"[{media_type}, which cannot be shown as text]"
