{{/* A Deployment with its budget and autoscaler. Takes what afm.pod and afm.probes take, but for values, and port. */}}
{{- define "afm.deployment" -}}
{{- $it := list .root .component -}}
{{- $values := include "afm.valuesOf" $it | fromJson -}}
{{- $replicas := int $values.replicas -}}
{{- $scales := and $values.autoscaling.enabled $replicas -}}
{{- $linger := ternary (int $values.lingerSeconds) 0 (not (empty .takesCalls)) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "afm.metadata" $it | nindent 2 }}
spec:
  {{- if not $scales }}
  replicas: {{ $replicas }}
  {{- end }}
  {{- /* Gives a new pod time to appear in DNS before an old one stops. */}}
  minReadySeconds: 5
  progressDeadlineSeconds: {{ add $values.startSeconds 600 }}
  revisionHistoryLimit: 2
  strategy:
    rollingUpdate: {{ ternary "{maxSurge: 25%, maxUnavailable: 0}" "{maxSurge: 0, maxUnavailable: 1}" $values.surge }}
  selector:
    matchLabels:
      {{- include "afm.selector" $it | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "afm.selector" $it | nindent 8 }}
      annotations:
        {{- merge (dict "afm.dev/settings-checksum" (include "afm.settingsChecksum" .root)) $values.podAnnotations | toYaml | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: {{ add $linger $values.stopSeconds 15 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "afm.selector" $it | nindent 14 }}
      {{- include "afm.pod" (set (omit . "values") "values" $values) | nindent 6 }}
          ports:
            - containerPort: {{ .port }}
            {{- with .root.Values.monitoring.metricsPort }}
            - {name: metrics, containerPort: {{ int . }}}
            {{- end }}
          {{- include "afm.probes" (set (pick . "alive" "ready") "startSeconds" $values.startSeconds) | nindent 10 }}
          {{- if $linger }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ $linger }}}
          {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "afm.metadata" $it | nindent 2 }}
spec:
  {{- /* It never stops a node from being drained, only from losing several pods at once. */}}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "afm.selector" $it | nindent 6 }}
{{- if $scales }}
{{- if lt (int $values.autoscaling.maxReplicas) $replicas }}
  {{- fail (printf "%s.autoscaling.maxReplicas is below its replicas" .component) }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "afm.metadata" $it | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .root.Release.Name }}-{{ .component }}}
  minReplicas: {{ $replicas }}
  maxReplicas: {{ int $values.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int $values.autoscaling.cpuPercent }}}
{{- end }}
{{- end }}

{{/* Takes root, component, port and protocol, and perhaps type or headless. */}}
{{- define "afm.service" }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "afm.metadata" (list .root .component) | nindent 2 }}
spec:
  type: {{ .type | default "ClusterIP" }}
  {{- if .headless }}
  clusterIP: None
  {{- end }}
  selector:
    {{- include "afm.selector" (list .root .component) | nindent 4 }}
  ports:
    - {name: {{ .protocol }}, port: {{ .port }}}
{{- end }}
