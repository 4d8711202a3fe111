"""/v1/feedback: what a caller says of a chat completion."""

from afm.ports.agent import SendFeedbackRequest
from afm.ports.requests import Feedback, RequestId
from afm_services.gateway.endpoints import Endpoints


class FeedbackBody(Feedback):
    id: RequestId


async def feedback(body: FeedbackBody, endpoints: Endpoints) -> object:
    given = Feedback(**body.model_dump(exclude={"id"}))
    await endpoints.services.agent.send_feedback(
        SendFeedbackRequest(project=endpoints.project, id=body.id, feedback=given)
    )
    return {"id": body.id, "object": "feedback"}
