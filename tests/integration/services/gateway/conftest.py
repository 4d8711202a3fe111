from types import SimpleNamespace

import openai
import pytest

from afm import sdk
from afm.client.artifacts import ArtifactClient
from afm.client.connection import connect
from afm.core.habits import Limits
from afm.ports.model import FinishReason
from afm.ports.store import Kind, RegisterVersionRequest
from afm.runtime.files.scratch import Scratch
from afm.runtime.settings import Settings
from afm.text.tokenizer import Tokenizer
from afm_cli.host.embedded import embedded_services
from afm_services.gateway.server import serve_gateway
from afm_services.model.engine.engine import Engine
from afm_services.model.vocabulary import Vocabulary
from tests.support.chat_models import write_chat_checkpoint


@pytest.fixture(scope="module")
def native_checkpoint(tmp_path_factory):
    limits = Limits(context_length=4096, output_tokens=400)
    return write_chat_checkpoint(tmp_path_factory.mktemp("native"), template="qwen3", limits=limits)


@pytest.fixture
async def served(tmp_path, native_checkpoint, monkeypatch):
    """The model writes the texts in `script`, a token at a time. When there are none, its random weights do.

    An error in `script` is raised once the model has begun to write.
    """
    tokenizer, vocabulary = Tokenizer.load(native_checkpoint), Vocabulary(native_checkpoint)
    script, prompts, generate = [], [], Engine.generate

    async def scripted(engine, request, on_tokens=None):
        prompts.append(tokenizer.decode(request.token_ids))
        if not script:
            return await generate(engine, request, on_tokens)
        if isinstance(script[0], Exception):
            on_tokens(tokenizer.encode("Well, "))
            raise script[0]
        whole = tokenizer.encode(f"{script.pop(0)}<|im_end|>")
        tokens = whole[: request.max_tokens]
        for token in tokens[:-1] if on_tokens else ():
            on_tokens([token])
        reason = FinishReason.END_OF_TEXT if tokens == whole else FinishReason.LENGTH
        return vocabulary.response(tokens, [-0.5] * len(tokens), reason, 0, (), ())

    monkeypatch.setattr(Engine, "generate", scripted)
    settings = Settings(home=tmp_path, store_requests=True)
    with Scratch.under(settings.home) as scratch:
        async with (
            embedded_services(settings, scratch) as address,
            connect(address) as services,
            serve_gateway(address, 0, settings) as url,
            sdk.AsyncClient(address) as own,
            openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client,
        ):
            artifacts = ArtifactClient(services.store, scratch, tmp_path / "cache")
            checkpoint = await artifacts.put(native_checkpoint, Kind.CHECKPOINT)
            await services.store.register_version(RegisterVersionRequest(model="tiny", checkpoint=checkpoint))
            yield SimpleNamespace(
                url=url,
                client=client,
                sdk=own,
                services=services,
                script=script,
                prompts=prompts,
                address=address,
                home=tmp_path,
            )
