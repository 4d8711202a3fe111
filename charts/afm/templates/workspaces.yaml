{{- /* Whoever may make a pod may read its namespace's Secrets, so workspaces have a namespace that holds none of ours. */}}
{{- define "afm.workspaceNamespace" -}}
{{ .Values.workspaces.namespace | default (printf "%s-%s-workspaces" .Release.Namespace .Release.Name) }}
{{- end }}

{{- /* What the environment service's pods get, as more arguments of afm.pod. */}}
{{- define "afm.workspaceAccess" -}}
{{- with .Values.workspaces }}
{{- $variables := dict "AFM_WORKSPACE_NAMESPACE" (include "afm.workspaceNamespace" $) "AFM_WORKSPACE_RUNTIME_CLASS" .runtimeClass "AFM_WORKSPACE_IMAGE" .image }}
{{- $limits := dict "AFM_WORKSPACE_MEMORY_MIB" (toJson .memoryMib) "AFM_WORKSPACE_DISK_MIB" (toJson .diskMib) "AFM_WORKSPACE_CPUS" (toJson .cpus) }}
{{- if ($.Values.programs).enabled }}
  {{- $_ := set $variables "AFM_PROGRAM_SECRETS" ($.Values.programs.secrets | default dict | toJson) }}
{{- end }}
{{- dict "account" "environment" "variables" (merge $variables $limits) | toJson }}
{{- end }}
{{- end }}

{{- define "afm.workspaceMetadata" -}}
{{- set (include "afm.metadata" . | fromYaml) "namespace" (include "afm.workspaceNamespace" (first .)) | toJson }}
{{- end }}

{{- if (.Values.workspaces).enabled }}
{{- $namespace := include "afm.workspaceNamespace" . }}
{{- if or (eq $namespace .Release.Namespace) (gt (len $namespace) 63) }}
  {{- fail "workspaces.namespace must be a new namespace, apart from the release's, with at most 63 characters" }}
{{- end }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote $namespace }}
  labels:
    {{- include "afm.selector" (list . "workspaces") | nindent 4 }}
    {{- /* Tasks' images run as root. This still refuses privileges, and the node's files, processes and network. */}}
    pod-security.kubernetes.io/enforce: baseline
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "afm.metadata" (list . "environment") | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{ include "afm.workspaceMetadata" (list . "environment") }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, delete]
  # A WebSocket starts with a GET, for which newer API servers also ask for `create`.
  - apiGroups: [""]
    resources: [pods/attach]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{ include "afm.workspaceMetadata" (list . "environment") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-environment}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-environment, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: v1
kind: ResourceQuota
metadata: {{ include "afm.workspaceMetadata" (list . "workspaces") }}
spec:
  hard: {pods: {{ int .Values.workspaces.maxPods | quote }}}
---
# These two are made whatever networkPolicy.enabled says, since a task that has no network relies on them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ include "afm.workspaceMetadata" (list . "no-network") }}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ include "afm.workspaceMetadata" (list . "public-network") }}
spec:
  podSelector:
    matchLabels: {afm.dev/network: public}
  policyTypes: [Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- include "afm.publicAddresses" . | nindent 4 }}
{{- if .Values.networkPolicy.enabled }}
{{- if not .Values.workspaces.apiServerCidrs }}
  {{- fail "workspaces.enabled needs workspaces.apiServerCidrs. `kubectl get endpointslices kubernetes --namespace default` shows the addresses" }}
{{- end }}
{{- include "afm.policy" (list . "environment-to-api-server") }}
spec:
  podSelector: {{ include "afm.pods" (list . "In" (list "environment")) }}
  policyTypes: [Egress]
  egress:
    - to:
        {{- range .Values.workspaces.apiServerCidrs }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
      ports: [{port: 443}, {port: 6443}]
{{- end }}
{{- end }}
