{{- /* A team's own agent runs in the workspaces' namespace, whose other policy admits nothing in or out. */}}
{{- if (.Values.programs).enabled }}
{{- if not (.Values.workspaces).enabled }}
  {{- fail "programs.enabled needs workspaces.enabled, since a program's pods run in the workspaces' namespace" }}
{{- end }}
{{- $programs := dict "matchLabels" (dict "afm.dev/network" "program") | toJson }}
{{- $gateway := include "afm.pods" (list . "In" (list "gateway")) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ include "afm.workspaceMetadata" (list . "programs") }}
spec:
  podSelector: {{ $programs }}
  policyTypes: [Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
          podSelector: {{ $gateway }}
      ports: [{port: 8080}]
    {{- include "afm.publicAddresses" . | nindent 4 }}
    {{- range .Values.programs.egress }}
    - {{ toJson . }}
    {{- end }}
{{- if .Values.networkPolicy.enabled }}
{{- include "afm.policy" (list . "from-programs") }}
spec:
  podSelector: {{ $gateway }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ include "afm.workspaceNamespace" . | quote }}}
          podSelector: {{ $programs }}
      ports: [{port: 8080}]
{{- end }}
{{- end }}
