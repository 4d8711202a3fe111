"""The lowest role that may call each RPC. An RPC that is not listed is refused to everyone."""

from afm.core.errors import Forbidden
from afm.ports.access import ApiKey, Role

_RPCS = {
    Role.CALLER: {
        "access": "WhoAmI",
        "agent": "Ask AskStream ListModels SendFeedback",
    },
    Role.TRAINER: {
        "crawl": "Crawl",
        "environment": "CheckTasks GetCodeDigests RunEpisode RunProgram",
        "ledger": "StartJob GetJob QueueItems WatchJob StopJob DeleteJob ClaimItems PutResults GetResults",
        "metrics": "PutMetrics ListMetrics",
        "model": "DescribeModel Generate GenerateStream OpenPolicy UpdateWeights DescribeSampler ClosePolicy",
        "notes": "ListNotes RecallNotes",
        "requests": "ListRequests",
        "reward": "Score CheckVerifier Choose",
        "rollouts": "OpenRollout FinishRollout HoldRollout",
        "routes": "GetTraffic",
        "runs": "StartAttempt UpdateAttempt GetAttempt ListAttempts",
        "sandbox": "Execute",
        "search": "Search GetDocument IndexCorpus DescribeWebSearch",
        "store": (
            "PutTrajectories ListTrajectories GetUploadProgress UploadArtifact DownloadArtifact GetArtifact "
            "PrepareUpload PrepareDownload "
            "ListArtifacts DeleteArtifact GetLineage RegisterVersion ListVersions ResolveModel ListAliasMoves "
            "GetSpending RecordReply ReplayReply CountTrajectories"
        ),
        "tools": "DescribeTools CallTool",
    },
    Role.PROMOTER: {
        "store": "MoveAlias RollBackAlias",
    },
    Role.ADMIN: {
        "access": "CreateKey ListKeys LimitKey RevokeKey ListAuditEvents",
        "notes": "DeleteNotes",
        "requests": "DeleteRequests Erase",
    },
    Role.SERVICE: {
        "access": "FindKey CheckToken ChargeKey",
        "notes": "PutNotes",
        "requests": "KeepRequest PutFeedback",
        "rollouts": "CallRollout",  # It is the one RPC that a rollout's own key opens.
        # A route names an address that agents then call with the services' key, and a canary's counts move an alias.
        "routes": "PutRoute ListRoutes DeleteRoute ReportTraffic",
        "store": "ChargeRun",  # It also gives refunds.
    },
}

LEAST_ROLES = {
    (contract, rpc): role for role, own in _RPCS.items() for contract, rpcs in own.items() for rpc in rpcs.split()
}


def insufficient_role_error(act: str, needed: Role, held: ApiKey) -> Forbidden:
    refusal = f"{act} takes the role {needed}, and this {'token' if held.issuer else 'key'}'s is {held.role}"
    if needed is Role.SERVICE:
        return Forbidden(refusal)
    if held.issuer:
        return Forbidden(
            f"{refusal}. A token gets its role from its issuer's mappings: add one with the role {needed} for "
            f"{held.issuer} to the store's AFM_OIDC_ISSUERS (in the chart, access.oidcIssuers)"
        )
    return Forbidden(f"{refusal}. An admin makes such a key: `afm keys create NAME --role {needed}`")
