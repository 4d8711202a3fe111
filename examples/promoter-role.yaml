# The permissions that `afm promote --agent-model` needs. Apply it in the release's namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: afm-promoter
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: afm-promoter
rules:
  - apiGroups: [afm.dev]
    resources: [promotions]
    verbs: [create, get]
  - apiGroups: [afm.dev]
    resources: [agentmodels]
    verbs: [get]
  # Only for Argo Workflows, whose pods report their steps' results in this way.
  - apiGroups: [argoproj.io]
    resources: [workflowtaskresults]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: afm-promoter
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: afm-promoter}
subjects:
  - {kind: ServiceAccount, name: afm-promoter}
