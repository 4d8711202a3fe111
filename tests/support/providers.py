"""The errors with which each provider's OpenAI-style API refuses a request, in the form that its users report."""

from tests.support.stand_ins import reply

_MISTRAL_FIELDS = {"model", "messages", "temperature", "top_p", "max_tokens", "stream", "stop", "random_seed"}


def error(status, message, **more):
    return reply(status, {"error": {"message": message, "type": "invalid_request_error", **more}})


def out_of_credit(number=0):
    return error(400, f"Your credit balance is too low to access the Anthropic API. (request id: req_01x{number})")


def finishing(content, reason):
    return reply(200, {"choices": [{"message": {"content": content}, "finish_reason": reason}]})


def claude(body):
    if {"temperature", "top_p"} <= body.keys():
        return error(400, "`temperature` and `top_p` cannot both be specified for this model. Please use only one.")
    if body["messages"][-1]["role"] == "assistant":
        message = "This model does not support assistant message prefill."
        return error(400, f"{message} The conversation must end with a user message.")
    return None


def gemini(body):
    unknown = sorted(body.keys() & {"frequency_penalty", "seed"})
    lines = [f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.' for name in unknown]
    refusal = [{"error": {"code": 400, "message": "\n".join(lines), "status": "INVALID_ARGUMENT"}}]
    return reply(400, refusal) if unknown else None


def grok(body):
    names = {"presence_penalty": "presencePenalty", "frequency_penalty": "frequencyPenalty", "stop": "stop"}
    for name in sorted(body.keys() & names):
        message = f"Argument not supported on this model: {names[name]}"
        return reply(400, {"code": "Client specified an invalid argument", "error": message})
    return None


def gpt5(body):
    for name in sorted(body.keys() & {"max_tokens", "stop", "top_p", "presence_penalty", "frequency_penalty"}):
        advice = " Use 'max_completion_tokens' instead." if name == "max_tokens" else ""
        return error(400, f"Unsupported parameter: '{name}' is not supported with this model.{advice}", param=name)
    if body.get("temperature", 1) != 1:
        message = f"Unsupported value: 'temperature' does not support {body['temperature']} with this model."
        return error(400, f"{message} Only the default (1) value is supported.", param="temperature")
    return None


def mistral(body):
    if unknown := sorted(body.keys() - _MISTRAL_FIELDS):
        problem = {"type": "extra_forbidden", "msg": "Extra inputs are not permitted"}
        detail = [problem | {"loc": ["body", name], "input": body[name]} for name in unknown]
        return reply(422, {"object": "error", "message": {"detail": detail}, "type": "invalid_request_error"})
    if body["messages"][-1]["role"] == "assistant":
        message = "Expected last role User or Tool (or Assistant with prefix True) for serving but got assistant"
        return reply(400, {"object": "error", "message": message, "type": "invalid_request_error"})
    return None


def as_provider(provider, write):
    """For `chat_server`. Mistral's reasoning models give their content as parts."""

    def write_unless_refused(body):
        if (refusal := provider(body)) is not None:
            return refusal
        if provider is not mistral:
            return write(body)
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Is it <answer>no</answer>?"}]}
        return finishing([thinking, {"type": "text", "text": write(body)}], "stop")

    return write_unless_refused
