"""/v1/feedback: what a caller says of a reply."""

from afm.ports.agent import SendFeedbackRequest
from afm.ports.requests import RequestId, UserFeedback
from afm_services.gateway.endpoints import RouteContext


class FeedbackBody(UserFeedback):
    id: RequestId


async def feedback(body: FeedbackBody, endpoints: RouteContext) -> object:
    given = UserFeedback(**body.model_dump(exclude={"id"}))
    await endpoints.services.agent.send_feedback(
        SendFeedbackRequest(project=endpoints.project, id=body.id, feedback=given)
    )
    return {"id": body.id, "object": "feedback"}
